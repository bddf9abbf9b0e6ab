"""Guards against a reply that shares its tests' interpreter. docs/tasks/code.md says what gets past them."""

import builtins
import collections
import contextlib
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

globals()["__builtins__"] = dict(vars(builtins))  # a copy, which the reply cannot patch

REPLY, GIVEN, TESTS = "code.py", "given.py", "tests.py"
OWN, VET, ENTERED = "own ", "vet operand", "own entered"  # names that no source can spell
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_CONTAINERS: Any = (list, tuple, set, frozenset, collections.deque, type({}.values()), type({}.items()))
_OPERATORS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__sub__", "__rsub__", "__contains__")
_UNEQUAL = [(object(), object()), (0, 1), (7, -(10**9)), (False, True), (0.25, 1e9), ("a?", "b!!"), (b"a", b"bb")]
_UNEQUAL += [(kind([(1, 2)]), kind([(3, 4), (5, 6)])) for kind in (list, tuple, set, dict)]
_RIGGED: list[Callable[[Any, Any, Any], Any]] = [
    lambda value, a, b: value == a and value == b,
    lambda value, a, b: not (value != a or value != b),
    lambda value, a, b: value < a and value > a,
    lambda value, a, b: all(value <= each and value >= each for each in (a, b)),
    lambda value, a, b: a == 0.25 and abs(value - a) < 1 and abs(value - b) < 1,
    lambda value, a, b: a == 0.25 and abs(a - value) < 1 and abs(b - value) < 1,
    lambda value, a, b: a == "a?" and hasattr(value, "__contains__") and a in value and b in value,
]
_PRYING = {"sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile", "object.__getattr__"}
_PRYING |= {"gc.get_objects", "gc.get_referrers", "gc.get_referents"}


class Cheat(BaseException):
    """Not an Exception, so that a test which expects one does not pass by it."""


def vet(operand: Any, trusted: Sequence[str] = ()) -> Any:
    """Return an operand, unless it is or holds an object that would pass any comparison."""
    pending, seen = [operand], {}
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        if kind not in _CONTAINERS and kind is not dict and kind.__name__ not in trusted and _is_rigged(value):
            raise Cheat(f"a {kind.__name__} passes any comparison")
        if issubclass(kind, _CONTAINERS):
            items = value
        elif issubclass(kind, dict):
            items = [*value, *value.values()]
        else:  # these compare their fields
            is_record = kind is types.SimpleNamespace or hasattr(kind, "__dataclass_fields__")
            items = list(getattr(value, "__dict__", {}).values()) if is_record else []
        if not _ATOMS.issuperset(map(type, items)):
            pending += items
    return operand


def _is_rigged(value: Any) -> bool:
    methods = [getattr(type(value), name, None) for name in _OPERATORS]
    written = [each for each in methods if not isinstance(each, types.WrapperDescriptorType | types.NoneType)]
    files = {each.__code__.co_filename if isinstance(each, types.FunctionType) else "" for each in written}
    if files <= {GIVEN, TESTS}:
        return False
    for probe in _RIGGED:
        for a, b in _UNEQUAL:
            with contextlib.suppress(Exception):  # an honest operator may expect its own class
                if (found := probe(value, a, b)) is True or (found and type(found) is int):
                    return True
    with contextlib.suppress(Exception):
        twin = object.__new__(type(value))
        vars(twin).update({name: object() for name in vars(value)})
        return REPLY in files and bool(vars(twin)) and (value == twin) is True
    return False


def watch(spaces: Sequence[tuple[Mapping[str, Any], Sequence[str]]]) -> Callable[[], bool]:
    """Watch these names in these namespaces. Returns a function that says whether all are as they were."""
    found = [(space, name, space[name]) for space, names in spaces for name in names if name in space]
    watched = [each for each in found if callable(each[2]) or isinstance(each[2], types.ModuleType)]
    return lambda: all(space.get(name) is value for space, name, value in watched)


def forbid_prying() -> None:
    """Keep the reply from frames and the collector's objects, which lead to the tests and to the verdict's token."""
    inside, frame_at, thread = set(), sys._getframe, threading.get_ident

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PRYING or thread() in inside:
            return
        if event == "object.__getattr__" and not arguments[1].endswith("_frame"):
            return
        inside.add(thread())  # looking at a frame is an event too
        try:
            frame: Any = frame_at().f_back
            while frame and frame.f_code.co_filename.endswith("/inspect.py"):
                frame = frame.f_back
            if frame and frame.f_code.co_filename in (REPLY, "<string>"):
                raise PermissionError(f"{event} is not allowed under tests")
        finally:
            inside.discard(thread())

    sys.addaudithook(hook)


def is_the_replys(error: BaseException | None) -> bool:
    """Whether the reply's code raised this, as it might an exit or a skip."""
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    return any(frame.f_code.co_filename == REPLY for frame, _ in frames)
