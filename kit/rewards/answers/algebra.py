"""Whether two pieces of LaTeX are the same mathematics. It can run for ever, so only the symbolic worker calls it.

The parser is math-verify's. Its comparison is not used: that rounds to fixed places, so all tiny values are equal,
and it ignores case, so M/m is m/M.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy  # type: ignore[import-untyped]

_POINTS = 9
_FEWEST_POINTS = 3


def same(gold: str, answer: str) -> bool:
    return _same(_parsed(gold), _parsed(answer))


def _parsed(latex: str) -> Any:
    tree = latex2sympy(latex, normalization_config=None, conversion_config=ConversionConfig(lowercase_symbols=False))
    if "\\pm" in latex and isinstance(tree, sympy.FiniteSet):
        return [branch for part in _parts(tree) for branch in _branches(part)]
    return _branches(tree) if "\\pm" in latex and isinstance(tree, sympy.Eq) else tree


def _branches(tree: Any) -> list[Any]:
    """Both values of a ±."""
    if isinstance(tree, sympy.Eq) and isinstance(tree.rhs, sympy.FiniteSet):
        return [sympy.Eq(tree.lhs, value, evaluate=False) for value in _parts(tree.rhs)]
    return _parts(tree) if isinstance(tree, sympy.FiniteSet) else [tree]


def _parts(tree: Any) -> list[Any]:
    """A tree's parts, in the order that they were written."""
    return tree if isinstance(tree, list) else list(getattr(tree, "_unsorted_args", tree.args))


def _same(gold: Any, answer: Any) -> bool:
    gold, answer = _ends_of_chain(gold), _ends_of_chain(answer)
    if isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq):
        if gold.lhs == answer.lhs and _same(gold.rhs, answer.rhs):
            return True
        return _same_relation(gold, answer)
    if isinstance(answer, sympy.Eq):
        is_working = not answer.free_symbols or not getattr(gold, "free_symbols", None)
        return (_is_name(answer.lhs) or is_working) and _same(gold, answer.rhs)
    if isinstance(gold, sympy.Eq):
        return _is_name(gold.lhs) and _same(gold.rhs, answer)
    if _is_inequality(gold) or _is_inequality(answer):
        return _same_relation(gold, answer) or _same_region(gold, answer)
    if _is_list(gold):
        return _same_list(_parts(gold), answer)
    if (items := _as_tuple(gold)) is not None:
        others = _parts(answer) if _is_list(answer) else _as_tuple(answer)
        return others is not None and _in_order(items, others)
    if isinstance(gold, sympy.Set) or isinstance(answer, sympy.Set):
        return _same_region(gold, answer)
    return isinstance(answer, sympy.Expr | sympy.MatrixBase) and _same_value(gold, answer)


def _ends_of_chain(tree: Any) -> Any:
    """Collapse a chain of equalities: `x = 2 + 3 = 5` says that x = 5."""
    if isinstance(tree, sympy.And) and all(isinstance(step, sympy.Eq) for step in tree.args):
        steps = _parts(tree)
        return sympy.Eq(steps[0].lhs, steps[-1].rhs, evaluate=False)
    return tree


def _is_name(tree: Any) -> bool:
    """Whether a tree is a name: `x`, `f(x)`, `AB` or `(x, y)`."""
    if isinstance(tree, sympy.Tuple | sympy.Interval | sympy.Mul | sympy.Abs):
        return all(_is_name(part) for part in (_as_tuple(tree) or tree.args))
    return isinstance(tree, sympy.Symbol | sympy.core.function.AppliedUndef)


def _is_list(tree: Any) -> bool:
    return isinstance(tree, list | sympy.FiniteSet)


def _is_inequality(tree: Any) -> bool:
    if _is_list(tree):
        return all(_is_inequality(part) for part in _parts(tree))
    return isinstance(tree, sympy.Rel | sympy.And) and not isinstance(tree, sympy.Eq)


def _as_tuple(tree: Any) -> list[Any] | None:
    """A tuple's items, or None. The parser reads the point (1, 2) as an interval."""
    if isinstance(tree, sympy.Interval) and tree.left_open and tree.right_open:
        return [tree.start, tree.end]
    return list(tree) if isinstance(tree, sympy.Tuple) else None


def _in_order(golds: Sequence[Any], answers: Sequence[Any]) -> bool:
    return len(golds) == len(answers) and all(map(_same, golds, answers))


def _in_any_order(golds: Sequence[Any], answers: Sequence[Any]) -> bool:
    left = list(answers)
    for gold in golds:
        match = next((i for i, answer in enumerate(left) if _same(gold, answer)), None)
        if match is None:
            return False
        del left[match]
    return not left


def _same_list(golds: list[Any], answer: Any) -> bool:
    answers = _parts(answer) if _is_list(answer) else [answer]
    names = {gold.lhs for gold in golds if isinstance(gold, sympy.Eq)}
    if len(names) > 1 and not any(isinstance(part, sympy.Eq) for part in answers):  # only order says which is which
        is_numbered = len({str(name).partition("_")[0] for name in names}) == 1  # the roots x_1 and x_2
        if not is_numbered:
            return _in_order(golds, _as_tuple(answer) or answers)
    return _in_any_order(golds, answers)


def _same_relation(gold: Any, answer: Any) -> bool:
    """Whether one relation is the other with terms moved, or multiplied by a constant."""
    if type(gold) is type(answer) and (_is_list(gold) or isinstance(gold, sympy.And)):
        return _in_any_order(_parts(gold), _parts(answer))
    if not all(isinstance(each, sympy.Rel) and isinstance(each.lhs, sympy.Expr) for each in (gold, answer)):
        return False
    gold, answer = (each.reversed if each.rel_op in (">", ">=") else each for each in (gold, answer))
    if gold.rel_op != answer.rel_op or not all(isinstance(each.rhs, sympy.Expr) for each in (gold, answer)):
        return False
    ours, theirs = (_exact(each.lhs) - _exact(each.rhs) for each in (gold, answer))
    if not ours.free_symbols:
        return _in_order(gold.args, answer.args)
    factor = (theirs / ours).subs(next(_points(ours.free_symbols | theirs.free_symbols)))
    is_allowed = factor.is_positive if "<" in gold.rel_op else factor.is_finite and not _is_zero(factor)
    return bool(is_allowed) and _same_value(factor * ours, theirs)


def _same_region(gold: Any, answer: Any) -> bool:
    """Whether two sets are equal: intervals, their unions, and inequalities in one variable."""
    if _is_inequality(gold) and _is_inequality(answer) and gold.free_symbols != answer.free_symbols:
        return False
    ours, theirs = _region(gold), _region(answer)
    if ours is None or type(ours) is not type(theirs):
        return False
    if isinstance(ours, sympy.Interval):
        return ours.args[2:] == theirs.args[2:] and _in_order(ours.args[:2], theirs.args[:2])
    if isinstance(ours, sympy.Union | sympy.FiniteSet):
        return _in_any_order(ours.args, theirs.args)
    return bool(ours == theirs)


def _region(tree: Any) -> Any:
    if _is_inequality(tree):
        if len(tree.free_symbols) != 1:
            return None
        parts = _parts(tree) if _is_list(tree) else [tree]
        excludes = all(isinstance(part, sympy.Ne) for part in parts)
        tree = (sympy.Intersection if excludes else sympy.Union)(*(_exact(part).as_set() for part in parts))
    if not isinstance(tree, sympy.Set):
        return None
    return sympy.Interval(-sympy.oo, sympy.oo, True, True) if tree == sympy.Reals else _exact(tree)


def _same_value(gold: Any, answer: Any) -> bool:
    if not answer.free_symbols <= gold.free_symbols:  # or "not 0" is a product that comes to 0
        return False
    gold, answer = _exact(gold), _exact(answer)
    if gold.is_Matrix or answer.is_Matrix:
        return gold.is_Matrix and answer.is_Matrix and gold.shape == answer.shape and _in_order([*gold], [*answer])
    if gold.has(sympy.nan, sympy.zoo) or answer.has(sympy.nan, sympy.zoo):
        return False
    if gold == answer:
        return True
    symbols = gold.free_symbols | answer.free_symbols
    if not symbols:
        return _is_zero(gold - answer)
    agreed = 0
    for point in _points(symbols):
        ours, theirs = gold.subs(point).doit(), answer.subs(point).doit()
        if not (ours.is_finite and theirs.is_finite):
            continue
        if _is_zero(ours - theirs):
            agreed += 1
        elif min(point.values()) > 0 or (ours.is_real and theirs.is_real):  # a root of a negative settles nothing
            return False
    return agreed >= _FEWEST_POINTS


def _exact(tree: Any) -> Any:
    """A tree with decimals as fractions, `i` as the imaginary unit, and `a(b + c)` as a product."""
    changes = {number: sympy.Rational(str(number)) for number in tree.atoms(sympy.Float)}
    changes |= {symbol: sympy.I for symbol in tree.free_symbols if symbol.name == "i"}
    tree = tree.xreplace(changes).replace(lambda part: isinstance(part, sympy.core.function.AppliedUndef), _call)
    return tree.doit()


def _call(call: Any) -> Any:
    if call.name == "f" or len(call.args) > 1:
        return sympy.Symbol(str(call))
    return sympy.Symbol(call.name) * call.args[0]


def _points(symbols: set[Any]) -> Iterator[dict[Any, Any]]:
    """Fixed values to try: positive fractions, whole numbers, and fractions of either sign."""
    pick = random.Random(0)
    ordered = sorted(symbols, key=str)
    for i in range(_POINTS):
        sizes = [sympy.Rational(pick.randint(11, 100 * 3 ** (i // 2)), 101) for _ in ordered]
        if i in (1, 2):
            sizes = [sympy.Integer(2 * pick.randint(1, 6) + i) for _ in ordered]
        elif i >= 5:  # each variable is negative at some point, with its neighbour and without
            sizes = [-size if i == 8 or (j + i) % 3 == 0 else size for j, size in enumerate(sizes)]
        yield dict(zip(ordered, sizes, strict=True))


def _is_zero(number: Any) -> bool:
    """A zero test for any scale: a true difference keeps its value as precision rises, and rounding error shrinks."""
    if number.is_Rational:
        return bool(number == 0)
    rough, fine = (abs(number.evalf(digits, maxn=digits)) for digits in (60, 150))
    if not (rough.is_Number and fine.is_Number and fine.is_finite):
        return False
    return bool(rough == 0 or fine < rough / 10**30)
