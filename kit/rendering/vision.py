"""What the data needs of a vision model before it is loaded: how many tokens an image takes."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kit.rendering import image_files
from kit.support.errors import Dropped
from kit.support.worker import Worker

WORKER = Worker("kit.backends.image_inputs")


@dataclass(frozen=True)
class Vision:
    repository: str
    revision: str | None = None
    trust_remote_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """`model.processor_options`."""
    encode: Callable[[str, Sequence[str]], list[int]] | None = None
    """The loaded model's processor, from a rendered prompt and its images' names."""

    def extra_tokens(self, name: str, prompt: str) -> int:
        """Beyond the template's own mark for it. `prompt` is any rendered one that has one image."""
        source = json.dumps([self.repository, self.revision, self.trust_remote_code, self.options])
        count = _extra_tokens(source, prompt, image_files.size_of(name))
        if isinstance(count, str):
            raise Dropped(f"the model's processor refuses its image ({count})")
        return count


@functools.cache
def _extra_tokens(source: str, prompt: str, size: tuple[int, int]) -> int | str:
    return WORKER.call("extra_tokens", source, prompt, size)
