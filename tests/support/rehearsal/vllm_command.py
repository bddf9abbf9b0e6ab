"""`vllm ...` on the pretend GPU."""

import multiprocessing
import os

from tests.support import rehearsal

if __name__ == "__main__":
    rehearsal.install(os.environ["REHEARSED_GPU"])

    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    # vLLM starts fresh interpreters to keep CUDA out of this one. Each would import everything again, and lack the GPU.
    registry._run_in_subprocess = lambda function: function()
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    main()
