"""`kit serve RUN`: the agents' endpoint, over a finished run."""

import contextlib
import sys

from kit.backends.sampling.server_key import given_key
from kit.backends.sampling.vllm_client import is_loopback
from kit.commands.served_model import ServedModel
from kit.commands.train.stop_signals import Stopper
from kit.commands.trained_model import TrainedModel
from kit.execution import scheduler
from kit.serving.dispatch import serve_until_cancelled
from kit.serving.endpoint import LOOPBACK, listen, new_key, url_of

KEY, PORT = "KIT_API_KEY", 8000


def serve_run(
    run: str, host: str | None, port: int | None, checkpoint: str | None, trust_remote_code: bool, recipe: str | None
) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    host, given = host or LOOPBACK, given_key(KEY)
    key, fix = given or new_key(), "Stop what has that port, or give another --port or --host."
    with listen(host, PORT if port is None else port, fix) as listening, Stopper(print).listening():
        model = TrainedModel(run, checkpoint, trust_remote_code, recipe)
        served = ServedModel(model)
        with (
            contextlib.suppress(KeyboardInterrupt),
            contextlib.closing(served),
            model.sampler.session(),
        ):
            if not is_loopback(host):
                print("Warning: HTTP carries the key and the messages in the clear.", file=sys.stderr)
            print(f"Serving at {url_of(listening)}/v1. Ctrl-C stops it.")
            print(f"Its key is in {KEY}." if given else f"Its key is {key}", flush=True)
            scheduler.run(serve_until_cancelled, listening, key, served.answer)
