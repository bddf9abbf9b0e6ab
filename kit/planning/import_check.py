"""What `kit doctor` runs in a worker, since an import that goes wrong can take its process with it."""

import sys

from kit.backends.plain import UnslothCpu
from kit.backends.unsloth_gpu import UnslothGpu
from kit.support.gpu import GPU


def import_unsloth(gpu: GPU | None) -> bool:
    """Whether Unsloth then has xformers' attention."""
    backend = UnslothGpu(gpu) if gpu else UnslothCpu(None)
    backend.start()
    return getattr(sys.modules.get("unsloth.models._utils"), "xformers", None) is not None
