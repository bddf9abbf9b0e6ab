"""Using objects that live in another process. Plain data crosses by value, and anything else as a Remote.

Tests and the code under test talk this way, so that the code can neither see the tests nor decide a comparison.
"""

import builtins
import json
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

from .values import decode, encode

Operations = Mapping[str, Callable[..., Any]]
# Each of these gives a value, which the tests then judge. One that takes the expected value, as `in` and `-` do,
# would let the object decide.
FORWARDED: Operations = {
    "getattr": getattr, "setattr": setattr, "len": len, "iter": iter, "next": next, "bool": bool, "str": str,
    "int": int, "float": float, "getitem": operator.getitem, "setitem": operator.setitem,
}  # fmt: skip
BETWEEN_REMOTES: Operations = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Gone(BaseException):
    """The other process has ended, or talks nonsense. A test's `except Exception` must not take it for an answer."""


class Link:
    def __init__(self, descriptor: int, operations: Operations) -> None:
        """`operations` are what the other end may ask for, beside calling a function that it was given."""
        self._reader, self._writer = os.fdopen(descriptor, "rb"), os.fdopen(os.dup(descriptor), "wb")
        self._operations = {**operations, "call": _call}
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Remote] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._send("ask", [operation, *arguments])
        return self.serve()

    def serve(self) -> Any:
        """Answer the other end until it answers this one."""
        while True:
            try:
                kind, data = json.loads(self._reader.readline())
                content = decode(data, self._resolved)
            except Exception:
                raise Gone from None
            if kind == "value":
                return content
            if kind == "error":
                raise _exception(*content)
            try:
                self._send("value", self._operations[content[0]](*content[1:]))
            except Exception as error:
                built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self._send("error", [built_in.__name__, str(error)])

    def _send(self, kind: str, content: Any) -> None:
        line = json.dumps([kind, encode(content, self._reference)])
        try:
            self._writer.write(f"{line}\n".encode())
            self._writer.flush()
        except OSError:
            raise Gone from None

    def _reference(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["yours", value._key]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _resolved(self, reference: list[Any]) -> Any:
        owner, key = reference
        return self._lent[key] if owner == "yours" else self._borrowed.setdefault(key, Remote(self, key))


class Remote:
    _link: Link
    _key: int

    def __init__(self, link: Link, key: int) -> None:
        vars(self).update(_link=link, _key=key)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._link.ask("call", self, arguments, keywords)
        for mine, theirs in zip([*arguments, *keywords.values()], afterwards, strict=False):
            _update(mine, theirs)
        return result

    def __eq__(self, other: object) -> bool:
        """Never the object's own `__eq__`. Two objects are equal when their classes and attributes are."""
        if other is None or other is self:
            return other is self
        if not isinstance(other, Remote):  # an error, so that `!=` does not pass either
            raise AssertionError(f"an object of the code's own was compared with a {type(other).__name__}")
        return bool(self._link.ask("state", self) == self._link.ask("state", other))

    def __hash__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would take what comes back for an address in this process
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda remote, *arguments: remote._link.ask(operation, remote, *arguments)


def _between_remotes(operation: str) -> Callable[..., Any]:
    return lambda left, right: left._link.ask(operation, left, right) if isinstance(right, Remote) else NotImplemented


for _operation in FORWARDED.keys() - {"getattr"}:
    setattr(Remote, f"__{_operation}__", _forwarded(_operation))
for _operation in BETWEEN_REMOTES:
    setattr(Remote, f"__{_operation}__", _between_remotes(_operation))


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Call a function. Returns its result, and the arguments that it may have changed in place."""
    result = function(*arguments, **keywords)
    if _equals_everything(result):
        raise AssertionError("the result equals everything")
    return result, [each if isinstance(each, list | dict | set) else None for each in [*arguments, *keywords.values()]]


def _equals_everything(value: Any) -> bool:
    try:
        return (value == object()) is True
    except Exception:  # an honest __eq__ may expect its own class
        return False


def _update(mine: Any, theirs: Any) -> None:
    if type(mine) is not type(theirs) or repr(mine) == repr(theirs):
        return
    if isinstance(mine, list):
        mine[:] = theirs
    elif isinstance(mine, dict | set):
        mine.clear()
        mine.update(theirs)


def _exception(name: str, message: str) -> Exception:
    kind = getattr(builtins, name, None)
    is_usable = isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, UnicodeError)
    return kind(message) if kind and is_usable else ValueError(message)
