"""`vllm ...` on the pretend GPU. The engine's process is spawned, and so imports this module too."""

import os

from tests import rehearsal

rehearsal.install(os.environ["REHEARSED_GPU"])

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
