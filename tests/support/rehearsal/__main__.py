"""`python -m tests.support.rehearsal t4 train demo` is `kit train demo` on a pretend T4."""

import sys

from kit.cli import main
from kit.support.gpu import GPUS
from kit.support.log import quietly
from tests.support import rehearsal

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in GPUS:
        sys.exit(f"Usage: python -m tests.support.rehearsal GPU COMMAND..., where GPU is one of: {', '.join(GPUS)}")
    install = rehearsal.install_for_serving if sys.argv[2] == "serve" else rehearsal.install
    with quietly():
        install(sys.argv.pop(1))
    main()
