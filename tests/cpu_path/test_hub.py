"""The real hub client against a mirror on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import tiny

PROGRAM = """
import sys, types, huggingface_hub.utils._http as client, kit
client.time = types.SimpleNamespace(sleep=lambda seconds: None)  # it retries for 23 s
for changes in eval(sys.argv[1]):
    try:
        print("result:", kit.train(kit.load_recipe("tiny_task.py", changes), check=False).status)
    except kit.KitError as error:
        print("result:", error.exit_code, str(error).replace("\\n", " "))
"""


def results(endpoint, cases):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_OFFLINE")}
    environment |= {
        "HF_ENDPOINT": endpoint,
        "HF_HOME": "cache",
        "NO_PROXY": "127.0.0.1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, repr(cases)], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [line.removeprefix("result: ") for line in done.stdout.splitlines() if line.startswith("result: ")]


@pytest.mark.slow
def test_each_failure_has_its_fix_and_a_cached_model_needs_no_hub(model, tmp_path):
    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            file = Path(model, self.path.rpartition("/")[2])
            is_ours = self.path.startswith("/me/tiny/resolve/")
            body = file.read_bytes() if is_ours and file.is_file() else b""
            code = (
                "EntryNotFound" if "me/tiny" in self.path else "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
            self.send_response(200 if body else 403 if code == "GatedRepo" else 404)
            headers = {
                "X-Repo-Commit": "a" * 40,
                "ETag": f'"{hashlib.sha1(body).hexdigest()}"',
                "Content-Length": len(body),
            }
            for name, value in (headers | ({} if body else {"X-Error-Code": code})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    tiny.recipe_file(tmp_path, "me/tiny", {"grpo.steps": 1})
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        gated, mistyped, no_data, fine = results(
            endpoint, [{"model.name": "me/gated"}, {"model.name": "me/tniy"}, {"data.source": "me/nothing"}, {}]
        )
        server.shutdown()
    assert gated.startswith("2 ") and "Accept its terms" in gated and fine == "finished"
    assert mistyped.startswith("2 The hub has no model me/tniy") and no_data.startswith(
        "2 The hub has no dataset me/nothing"
    )

    unreachable, cached = results(endpoint, [{"model.name": "me/other"}, {}])  # the mirror is gone
    assert unreachable.startswith(f"1 Cannot reach {endpoint}") and cached == "finished"
