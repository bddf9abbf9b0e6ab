"""Middleware that `kit serve` gives vLLM, whose key guards only some of its routes."""

from typing import Any

from starlette.responses import JSONResponse


class OnlyGuardedRoutes:
    """Middleware that closes the routes that ask for no key, such as /adapters, /invocations and /scale_elastic_ep."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))  # as vLLM's check of the key reads it
        is_open = scope["type"] == "lifespan" or path == "/health" or path.startswith("/v1/")
        app = self._app if is_open else JSONResponse({"error": "kit serve answers only /v1/ and /health."}, 404)
        await app(scope, receive, send)
