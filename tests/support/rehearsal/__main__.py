"""`python -m tests.support.rehearsal t4 train demo` is `kit train demo` on a pretend T4."""

import sys
from pathlib import Path

from kit.cli import main
from kit.support.gpu import GPUS
from kit.support.log import quietly
from tests.support import rehearsal

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in GPUS:
        sys.exit(f"Usage: python -m tests.support.rehearsal GPU COMMAND..., where GPU is one of: {', '.join(GPUS)}")
    starts_vllm = sys.argv[2] == "serve" and not any(Path(each, "run.json").is_file() for each in sys.argv[3:])
    install = rehearsal.install_for_serving if starts_vllm else rehearsal.install
    with quietly():
        install(sys.argv.pop(1))
    main()
