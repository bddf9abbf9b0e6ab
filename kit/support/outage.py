"""Telling an outage from a failure that a reply may have caused."""

_BUSY_OR_DOWN = (429, 502, 503, 504)  # a 500 may be the server choking on the reply
# Each client's errors for a connection that was refused or lost, by package and class.
_NO_CONNECTION = {
    "builtins.ConnectionError", "socket.gaierror", "requests.ConnectionError", "requests.RetryError",
    "urllib3.MaxRetryError", "httpx.NetworkError", "httpx.ConnectTimeout", "httpx.RemoteProtocolError",
    "httpx2.NetworkError", "httpx2.ConnectTimeout", "httpx2.RemoteProtocolError", "aiohttp.ClientConnectionError",
}  # fmt: skip


class ServerFull(ConnectionError):
    """A server has no session free. An episode whose `reset` raises this waits for another to end."""


def is_outage(error: BaseException) -> bool:
    """Whether a server could not be reached, or said that it is busy or down.

    An error's explicit cause counts. Its context does not: a fallback may have handled that, and then failed itself.
    """
    if isinstance(error, ExceptionGroup):
        return all(map(is_outage, error.exceptions))
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}
    status = getattr(getattr(error, "response", error), "status_code", None) or getattr(error, "status", None)
    if status in _BUSY_OR_DOWN or (kinds & _NO_CONNECTION and not isinstance(error, BrokenPipeError)):
        return True
    cause = error.__cause__ or getattr(error, "reason", None)  # as urllib has it
    return isinstance(cause, BaseException) and is_outage(cause)
