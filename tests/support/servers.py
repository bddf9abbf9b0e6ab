"""A small HTTP server on loopback, which a test gives its answers or has pass requests on to a real one."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

HANG, DROP = object(), object()
"""In place of (status, JSON): say nothing until the test ends; close the connection."""


def free_url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"http://127.0.0.1:{free.getsockname()[1]}"


@contextlib.contextmanager
def listening(answer):
    """`answer(route, body)` can be replaced on what is yielded, whose `calls` are those so far."""
    ended, state = threading.Event(), SimpleNamespace(answer=answer, calls=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            route = self.path.removeprefix("/v1/")
            state.calls.append(SimpleNamespace(route=route, body=body, key=self.headers.get("Authorization")))
            found = state.answer(route, body)
            if found is HANG:
                ended.wait()
            elif found is not DROP:
                with contextlib.suppress(ConnectionError):
                    self.send_response(found[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(found[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield state
        finally:
            ended.set()
            server.shutdown()
