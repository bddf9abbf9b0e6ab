"""Test code, read and compiled for the sandbox. A reply's code is never parsed in this process."""

import ast
import builtins
import contextlib
import functools
import importlib.util
import marshal
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

from kit.sandbox.inside.guards import ENTERED, GIVEN, OWN, TESTS, VET

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_COMPARES = re.compile("assert|equal|close|same", re.IGNORECASE)
_CAN_FAIL = re.compile("assert|raise|fail|exit")
_PYTEST_HOOK = re.compile("(setup|teardown)_(function|module)")
_BUILT_IN = {name for name in vars(builtins) if name[0] != "_"} - {"super"}  # the compiler must see `super`
_digits = threading.RLock()


class Suite(NamedTuple):
    request: dict[str, Any]
    """What `inside.testing` is sent."""
    wanted: list[str]
    """The names that the tests take from the reply."""
    imports: set[str]
    fault: str | None
    """Why a wrong reply would pass, if it would."""


@contextlib.contextmanager
def any_digits() -> Iterator[None]:
    """Lift Python's limit on an integer's digits while the data's tests are read."""
    with _digits:
        limit = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(0)
        try:
            yield
        finally:
            sys.set_int_max_str_digits(limit)


@functools.lru_cache(maxsize=64)  # a group's replies share their tests
@any_digits()
def compiled(tests: tuple[str, ...], setup: str, given: str, targets: tuple[str, ...]) -> Suite:
    """Compile a row's tests. Raises SyntaxError if they are not Python."""
    preamble, first, *trees = map(ast.parse, [given, setup, *tests])
    plans = [_plan(tree, source, targets) for tree, source in zip(trees, tests, strict=True)]
    nodes = [node for tree in [first, *trees] for node in ast.walk(tree)]
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    bound |= {
        node.name for node in nodes if isinstance(node, _Function | ast.ClassDef | ast.ExceptHandler) and node.name
    }
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    named = {re.split(r"\W", target)[0] for target in targets}
    free = read - bound - named - {"super", "__name__", "__file__"}
    dotted = [node for node in nodes if isinstance(node, ast.Attribute)]
    uses = {(node.value.id, node.attr) for node in dotted if isinstance(node.value, ast.Name)}
    modules = {name for name, _ in uses} & free & {*sys.stdlib_module_names, "pytest"}
    helpers = {node.name for node in preamble.body if isinstance(node, _Function)} - named
    own = free & (_BUILT_IN | helpers) | modules
    wanted, imports = free - own | named, _imports(nodes) | modules
    absent = {name for name in imports - sys.stdlib_module_names - {"pytest"} if not is_installed(name)}
    # Tests that take nothing else from the reply import it under a name of their own choice.
    module = "solution" if "solution" in imports else absent.pop() if len(absent) == 1 and not wanted else ""
    imports -= {module}
    if not module:  # where an assert, or all of them, would have nothing else to test, the function is named like `sum`
        asserts = (_names_in(node.test) for node in nodes if isinstance(node, ast.Assert))
        wanted |= {name for names in asserts if names <= own - modules for name in names} if wanted else own - modules
        own -= wanted
    if "pytest" in imports or any(plan["pytest"] for plan in plans):
        imports.add("pytest")
        plans = [plan | {"pytest": bool(plan["collected"])} for plan in plans]
    patched = {node.attr for node in dotted if not isinstance(node.ctx, ast.Load)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    patched |= {text.rpartition(".")[2] for text in texts}  # as by setattr or mock.patch
    request = {
        "given": _marshalled(preamble, GIVEN, set()),
        "setup": _marshalled(first, TESTS, own),
        "tests": [plan | {"code": _marshalled(tree, TESTS, own)} for plan, tree in zip(plans, trees, strict=True)],
        "wanted": sorted(wanted),
        "own": sorted(own | helpers - wanted),
        "modules": {name: [attribute for owner, attribute in uses if owner == name] for name in modules},
        "imports": sorted(imports),
        "module": module,
        "used": sorted((read | {node.attr for node in dotted}) - patched),
    }
    fault = next((plan["fault"] for plan in plans if plan["fault"]), None)
    return Suite(request, sorted(wanted), imports | _imports(list(ast.walk(preamble))), fault)


def is_installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _plan(tree: ast.Module, source: str, targets: tuple[str, ...]) -> dict[str, Any]:
    """How one piece of test code is run. A lone comparison becomes an assert, and `check` gets its call."""
    match tree.body:
        case [ast.Expr(ast.Compare() as comparison)]:
            tree.body, source = [ast.Assert(comparison)], "assert"
    defined = {node.name: node for node in _module_level(tree) if isinstance(node, _Function | ast.ClassDef)}
    used = _names_in(tree) if defined else set()
    if targets and "candidate" in source and not defined:
        tree.body[:0] = ast.parse(f"candidate = {targets[0]}").body
    if targets and "check" in defined.keys() - used:
        call = f"check({targets[0]})"
        is_async = isinstance(defined["check"], ast.AsyncFunctionDef)
        tree.body += ast.parse(f"import asyncio; asyncio.run({call})" if is_async else call).body
        used.add("check")
    statements = [each for node in tree.body for each in (node.body if _is_main_guard(node) else [node])]
    called = {
        ast.unparse(s.value.func) for s in statements if isinstance(s, ast.Expr) and isinstance(s.value, ast.Call)
    }
    collected, needs_pytest, unittests, lines = [], False, set[str](), re.split(r"\r\n?|\n", source)
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)] if "TestCase" in source else []
    idle = [node.name for node in classes if node.name not in defined and node.bases]  # inside a function
    for name, node in defined.items():
        text = "\n".join(lines[node.lineno - 1 : node.end_lineno])
        if isinstance(node, ast.ClassDef):
            bases = [ast.unparse(base) for base in node.bases]
            is_plain = any(base.endswith("TestCase") or base in unittests for base in bases)
            unittests |= {name} if is_plain else set()
            has_tests = "def test" in text or bool(defined.keys() & bases)
            has_init = any(isinstance(each, _Function) and each.name == "__init__" for each in node.body)
            is_async = any(isinstance(each, ast.AsyncFunctionDef) and each.name[:4] == "test" for each in node.body)
            idle += [name] * (is_async and bool({"TestCase", "unittest.TestCase"} & {*bases}))  # never awaited
            is_test = is_plain or (name.startswith("Test") and has_tests and not has_init)
        else:
            is_plain = not (node.args.args or node.decorator_list)
            is_helper = name in used and not (is_plain and _CAN_FAIL.search(text))
            is_test = name.startswith("test") and not is_helper
            is_test &= name not in called or isinstance(node, ast.AsyncFunctionDef)
        if is_test or _PYTEST_HOOK.match(name):
            collected.append(name)
            needs_pytest |= not (is_plain and is_test)
        elif name not in used and re.search(r"\bassert|\.raises", text) and not node.decorator_list:
            idle.append(name)
    fault = None
    if idle:
        fault = f"nothing runs the tests in `{idle[0]}`. Call it, name it test_..., or give `check` an entry_point"
    elif not _CAN_FAIL.search(source) or not (collected or len(tree.body) > len(defined)):
        fault = "a test in this row checks nothing"
    outside = any(map(_can_fail, (node for node in tree.body if not isinstance(node, _Function | ast.ClassDef))))
    return {"collected": collected, "pytest": needs_pytest, "checks_outside_functions": outside, "fault": fault}


def _can_fail(tree: ast.AST) -> bool:
    words = (getattr(node, "attr", getattr(node, "id", type(node).__name__)) for node in ast.walk(tree))
    return any(_CAN_FAIL.search(word.lower()) for word in words)


def _module_level(node: ast.AST) -> Iterator[ast.AST]:
    """The statements outside functions and classes, those under `if`, `try` and `with` included."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from () if isinstance(child, _Function | ast.ClassDef) else _module_level(child)


def _is_main_guard(node: ast.AST) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def _imports(nodes: list[ast.AST]) -> set[str]:
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {module.partition(".")[0] for module in modules}


def _marshalled(tree: ast.Module, file: str, own: set[str]) -> str:
    return marshal.dumps(compile(ast.fix_missing_locations(_Guarded(own).visit(tree)), file, "exec", optimize=0)).hex()


class _Guarded(ast.NodeTransformer):
    """Vets what is compared, and renames the tests' own names so that a reply cannot shadow them."""

    def __init__(self, own: set[str]) -> None:
        self._own, self._runners = own, {"unittest.main", "pytest.main"}

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module == "unittest":
            self._runners |= {each.name for each in node.names}
        return node

    def visit_FunctionDef(self, node: _Function) -> ast.AST:
        self.generic_visit(node)
        if _can_fail(node):  # so that tests of which none ran do not pass
            add = ast.Attribute(ast.Name(ENTERED, ast.Load()), "add", ast.Load())
            node.body.insert(bool(ast.get_docstring(node)), ast.Expr(ast.Call(add, [ast.Constant(1)], [])))
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(OWN + node.id, node.ctx) if node.id in self._own else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ops[0], ast.Is | ast.IsNot):
            node.left, *node.comparators = map(_vetted, [node.left, *node.comparators])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Sub):  # as in abs(found - expected) < 1e-6
            node.left, node.right = _vetted(node.left), _vetted(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if name == "main" and ast.unparse(node.func) in self._runners:  # the sandbox runs those tests itself
            return ast.Constant(0)
        self.generic_visit(node)
        if _COMPARES.search(name):
            node.args = list(map(_vetted, node.args))
        return node


def _vetted(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.Starred) else ast.Call(ast.Name(VET, ast.Load()), [node], [])
