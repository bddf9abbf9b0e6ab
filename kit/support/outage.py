"""Telling an outage from a failure that a reply may have caused."""

import socket

from kit.support.errors import causes

_BUSY_OR_DOWN = (429, 502, 503, 504)  # a 500 may be the server choking on the reply


def is_outage(error: BaseException) -> bool:
    """Whether a server could not be reached, or said that it is busy or down. HTTP clients chain the socket's error."""
    for cause in causes(error):
        status = getattr(getattr(cause, "response", cause), "status_code", None) or getattr(cause, "status", None)
        is_refused = isinstance(cause, ConnectionError | socket.gaierror) and not isinstance(cause, BrokenPipeError)
        if is_refused or status in _BUSY_OR_DOWN:
            return True
        if isinstance(cause, ExceptionGroup) and all(map(is_outage, cause.exceptions)):
            return True
    return False
