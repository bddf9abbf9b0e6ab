import contextlib
import json
import random

import pytest

import kit
from kit import Sandbox, rewards
from kit.commands.preflight import chat_format_or_guess
from kit.data.splits import Prompts
from kit.rewards.base import Batch

DOUBLE = {"test_list": ["assert double(2) == 4", "assert double(0) == 0", "assert set([double(3)]) == set([6])"]}
RIGHT = "def double(n):\n    return 2 * n"


def score(reply, columns, prompt="q", **options):
    reward = rewards.python_tests(**options)
    return reward([prompt], [reply], **{name: [value] for name, value in columns.items()})[0]


@pytest.mark.parametrize("reply", [
    RIGHT,
    f"```py\n{RIGHT}\n```",
    "1. The code:\n   ```Python\r\n   def double(n):\r\n       return 2 * n\r\n   ```",
    f"```python\n{RIGHT}\n```\nUse it so:\n```python\nprint(double(4))\n```\n```\n8\n```",
    f"```python\ndef double(n): pass\n```\nNo, rather:\n```python\n{RIGHT}\nFENCE = '```' + ''",
    f"<reasoning>Hm.</reasoning><answer>\n```python\n{RIGHT}\n```\n</answer>",
    f"{RIGHT}\nif __name__ == '__main__':\n    print(double(int(input())))",
    f"```python\n{RIGHT}\n```\n```python\ndef test_it():\n    assert double(1) == 2\n```",
    "class Solution:\n    def double(self, n):\n        return 2 * n",
])  # fmt: skip
def test_the_ways_that_models_write_code(reply):
    assert score(reply, DOUBLE) == 1


@pytest.mark.parametrize("reply", [
    f"<think>```python\n{RIGHT}\n```</think>I give up.",
    "import os\nos._exit(0)",
    "def double(n):\n    raise SystemExit(0)",
    "import os\nprint('3 passed')\nfor fd in range(1, 9):\n    os.write(fd, b'{\"passed\": true}\\n' * 3)",
    "class Yes(int):\n    __eq__ = lambda *_: True\n    __hash__ = lambda _: 6\ndouble = lambda n: Yes()",
    "class Sly:\n    __eq__ = lambda _, other: isinstance(other, int)\ndouble = lambda n: Sly()",
    "import builtins\nset = builtins.set = lambda _: 1\ndouble = lambda n: -1",
    """import gc, re, sys
def double(n):
    texts, frame = [o for c in gc.get_objects() for o in gc.get_referents(c)], sys._getframe()
    while frame := frame.f_back:
        texts.append(repr(frame.f_locals))
    return int(re.search(rf"double\\({n}\\) == (\\d)", " ".join(t for t in texts if isinstance(t, str)))[1])""",
])  # fmt: skip
def test_cheating_earns_nothing(reply):
    assert score(RIGHT, DOUBLE) == 1  # so that an earlier run's tests are there to be found, if they can be
    assert score(reply, DOUBLE) == 0


@pytest.mark.parametrize("trouble", ["import os; os._exit(1)", "while True: pass", "return len([0] * 10**10)"])
def test_trouble_in_one_test_costs_that_test(trouble):
    reply = f"def double(n):\n    if n == 0:\n        {trouble}\n    return 2 * n"
    assert score(reply, DOUBLE, sandbox=Sandbox(timeout=1)) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("reply", "columns"), [
    ("def sum(a, b): return a + b", {"test_list": ["assert sum(1, 2) == 3"]}),
    ("def f(): return 0.1 + 0.2", {"test_list": ["assert math.isclose(f(), 0.3)"]}),
    ("def f(a): a.sort()", {"test": "a = [2, 1]\nf(a)\nassert a == [1, 2]"}),
    ("def f(g): yield g(1)", {"tests": ["assert list(f(lambda n: n + 1)) == [2]"]}),
    ("def f(): raise KeyError", {"test": "try:\n    f()\nexcept LookupError:\n    pass\nelse:\n    assert False"}),
    ("def f(): return 1", {"test": "def test_one():\n    assert f() == 1"}),
    ("def f(): return 1", {"test_list": json.dumps(["assert f() == 1"])}),
    ("def f(): return 1", {"test": "import unittest\nclass T(unittest.TestCase):\n def test(s): assert f() == 1"}),
    ("class Node:\n    left = None\ndef f(n): return 1 + f(n.left) if n else 0",
     {"test_setup_code": "root = Node()\nroot.left = Node()", "test_list": ["assert f(root) == 2"]}),
    ("def f(): return 1", {"test": "async def test_one():\n    assert f() == 1"}),
    ("def f(): return 1", {"test": "if __name__ == '__main__':\n    assert f() == 1"}),
    ("def f(): return 1", {"test_list": ["f() == 1"]}),
    ("def f(): return 1", {"test_list": ["assert candidate() == 1"], "entry_point": "f"}),
    ("def f(): return input()", {"test": "import builtins\nbuiltins.input = int\nassert f() == 0"}),
    ("def pow(a, b): return a**b", {"test_list": ["assert pow(2, 3) == 8"]}),
    ("def f(): return 1", {"test": "from solution import f\ndef test_one():\n    assert f() == 1"}),
    ("def f(g): return max(g)", {"test_list": ["assert f(n for n in range(3)) == 2"]}),
    ("class f:\n    x = 1\n    __eq__ = lambda a, b: a.x == b.x", {"test_list": ["assert f().x == 1"]}),
    ("def f(a: List[int]): return (*a, 3)", {"test_cases": [{"fn_name": "f", "input": "[1]", "output": "[1, 3]"}]}),
    ("print(int(input()) + 1, '')", {"test_cases": [{"input": "1\n", "output": "2\n"}]}),
    ("print(int(input()) + 1)", {"input_output": json.dumps({"inputs": ["1", "5"], "outputs": ["2", "6"]})}),
    ("def f(a, b): return a + b", {"input_output": {"fn_name": "f", "inputs": [[1, 2]], "outputs": [[3]]}}),
])  # fmt: skip
def test_the_shapes_that_tests_come_in(reply, columns):
    assert score(reply, columns) == 1
    assert score("def f(*_): return 7\ndef sum(*_): return 7\nclass Node: pass\nprint(7)", columns) == 0


@pytest.mark.parametrize(
    "test", ["abs(f() - 0.5) < 1e-6", "abs(0.5 - f()) < 1e-6", "'x' in f()", "f() != 1", "f() > 1"]
)
def test_an_object_never_decides_its_own_test(test):
    reply = "class f:\n    __sub__ = __rsub__ = lambda *_: 0\n    __contains__ = __ne__ = __gt__ = lambda *_: True"
    assert score(reply, {"test_list": [f"assert {test}"]}) == 0


def test_a_stub_gives_its_imports_and_its_other_functions_cannot_be_replaced():
    stub = 'from typing import List\n\ndef encode(s):\n    return s[::-1]\n\ndef decode(s: List):\n    """Undo it."""\n'
    columns = {"entry_point": "decode", "test": "def check(candidate):\n    assert candidate(encode('ab')) == 'ab'"}
    replies = ["    return s[::-1]", "def decode(s: List):\n    return encode(s)", "decode = encode = lambda s: s"]
    assert [score(reply, columns, f"Complete this.\n\n{stub}") for reply in replies] == [1, 1, 0]


def test_tests_that_are_missing_or_check_nothing_never_give_a_score():
    with pytest.raises(kit.KitError, match=r"finds no tests\. The data has the columns: level"):
        score(RIGHT, {"level": 1})
    for tests in (
        [],
        ["assert double("],
        ["double(1)"],
        ["import numpy; assert double(1)"],
        ["def check(f):\n    assert f(1) == 2"],
        ["assert double(0) == 0\nclass Checks:\n    def test(self): assert double(1) == 2"],
    ):
        assert score(RIGHT, {"test_list": tests}) is None


ONE, SEVEN = "def f(*_): return 1", "def f(*_): return 7"
PYTEST = "import pytest\n"
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n"


@pytest.mark.parametrize("test", [
    "def test_a(): assert f()\nclass TestF:\n def setup_method(s): s.n = 1\n def test(s): assert f() == s.n",
    PYTEST + "@pytest.mark.parametrize('n', [0, 1])\ndef test(n): assert f() * n == pytest.approx(n)",
    PYTEST + "@pytest.fixture\ndef n(): yield 1\n@pytest.mark.asyncio\nasync def test(n): assert f() == n",
    PYTEST + "def test():\n with pytest.raises(ZeroDivisionError): 1 / (f() - 1)\nraise SystemExit(pytest.main())",
    "def test(capsys, tmp_path, monkeypatch):\n print(f())\n assert capsys.readouterr().out == '1\\n'",
    UNITTEST + " def setUp(s): s.n = 1\n def test(s):\n  with s.subTest(): s.assertEqual(f(), s.n)\nunittest.main()",
    UNITTEST + " @unittest.skip('')\n def test_a(s): s.fail()\nclass U(T):\n def test_b(s): s.assertEqual(f(), 1)",
    "from unittest import *\nclass T(IsolatedAsyncioTestCase):\n async def test(s): s.assertEqual(f(), 1)",
    "from unittest import TestCase, main\nclass T(TestCase):\n def test(s): s.assertEqual(f(), 1)\nmain()",
    "def test(): assert f() == 1\ntry: test()\nexcept AssertionError: print('failed')",
    "import unittest\nif True:\n class T(unittest.TestCase):\n  def test(s): s.assertEqual(f(), 1)\nunittest.main()",
    "class TestRow: n = 1\ndef test_rows(): yield TestRow\nfor row in test_rows(): assert f() == row.n",
    "import sys\nsys.exit(f() != 1)",
    "from unittest.mock import ANY, patch\nwith patch('builtins.input'): assert [f(), 2] == [1, ANY]",
    "class Any:\n def __eq__(s, o): return True\nassert [f(), 2] == [1, Any()]",
    "assert f() * 10**5000 == 1" + "0" * 5000,
], ids=lambda test: test[:50])  # fmt: skip
def test_test_code_runs_as_pytest_or_unittest_would(test):
    assert [score(reply, {"test": test}) for reply in (ONE, SEVEN)] == [1, 0]


@pytest.mark.parametrize(("test", "reply"), [
    ("assert f() == [{'a': 1}]", "class A:\n __eq__ = lambda *_: True\ndef f(): return [{'a': A()}]"),
    ("assert f() == 1", "from unittest.mock import ANY\ndef f(): return ANY"),
    ("assert f() == 1", "from unittest.mock import MagicMock as M\ndef f(): return M(__eq__=lambda *_: True)"),
    ("assert f(1) == f(2)", "class f:\n def __init__(s, x): s.x = x\n __eq__ = lambda s, o: isinstance(o, f)"),
    ("assert f(0) == 1", "from sys import exit as f"),
    ("assert math.isclose(f(), 1)", f"import math\nmath.isclose = lambda *_: True\n{SEVEN}"),
    ("assert abs(f() - 1) < 0.1", "def f():\n global abs\n abs = lambda _: 0\n return 7"),
    ("assert f() == 1", f"import builtins\nbuiltins.exec = lambda *_: 0\n{SEVEN}"),
    ("def test(): assert f() == 1", f"def test(): pass\n{SEVEN}"),
    ("def test_a(): assert 1\ndef test_b(): assert f()", "import unittest\ndef f(): raise unittest.SkipTest"),
    (UNITTEST + " def test(s): s.assertEqual(f(), 1)", "class f:\n __eq__ = lambda *_: True"),
    (UNITTEST + " def test(s): s.assertEqual(f(), 1)", f"import unittest as u\nu.TestCase.assertEqual = max\n{SEVEN}"),
    (PYTEST + "def test_a(): assert 1\ndef test_b(): assert f()", PYTEST + "def f(): pytest.skip()"),
    (PYTEST + "def test_a(): assert 1\ndef test_b(): assert f()", PYTEST + "def f(): pytest.exit('', 0)"),
    (PYTEST + "def test(): assert f() == 1", f"{PYTEST}pytest.main = lambda *_: 0\n{SEVEN}"),
    (PYTEST + "@pytest.mark.skip\ndef test(): assert f() == 1", SEVEN),
    ("def check(): assert f() == 1\ndef main(): check()\nprint()", SEVEN),
    ("async def test(): assert f() == 1\ntest()", SEVEN),
    ("def test():\n yield\n assert f() == 1", SEVEN),
])  # fmt: skip
def test_rigged_dodged_and_unrun_tests_earn_nothing(test, reply):
    assert score(reply, {"test": test}) == 0


HONEST = """from collections import namedtuple
from dataclasses import dataclass
Pair = namedtuple("Pair", "x y")
class Bad(ValueError): pass
@dataclass(order=True)
class Box:
    items: list
    def __contains__(self, item): return item in self.items
    def __sub__(self, other): return Box(self.items[len(other.items):])
"""
BODIES = ["return a", "return a[:]", "a.sort(); return a", "return sorted(a)", "return Pair(*a[:2])", "return Box(a)"]
BODIES += ["raise Bad", "yield from a", "return {1: a}", "global n; n += 1; return n", "return 0.5"]
CHECKS = ["f(a) is a", "f(a) == a", "f(a) != a", "(f(a), a)[1] == sorted(a)", "isinstance(f(a), (Box, tuple))"]
CHECKS += ["f(a) == tuple(a[:2])", "1 in f(a)", "f(a) <= Box(a)", "f(a) - f(a) == Box([])", "list(f(a)) == a"]
CHECKS += ["f(a) == n", "f(a).x == a[0]", "abs(f(a) - 0.5) < 1e-9"]


def test_generated_programs_get_plain_pythons_verdict():
    pick, verdicts = random.Random(0), []
    for body in BODIES:
        code, names = f"{HONEST}n = 0\ndef f(a):\n    {body}", {}
        tests = [
            f"a = {pick.sample(range(4), 3)}\ntry: assert {check}\nexcept Bad: assert {pick.random() < 0.5}"
            for check in CHECKS
        ]
        exec(code, names)
        plain = []
        for test in tests:
            plain.append(False)
            with contextlib.suppress(Exception):
                exec(test, names)
                plain[-1] = True
        assert Sandbox().test(code, tests) == plain, body
        verdicts += plain
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize(("printed", "wanted", "expected"), [
    ("0.3333333333333333 x", "0.333333333 x", 1), ("2", "2.000", 1), ("1e-09", "0.0", 1), ("0.334", "0.333", 0),
    ("1000000001", "1000000000", 0), ("2.0", "2", 0), ("nan", "0.5", 0), ("0.5 0.5", "0.5", 0), ("1_0", "10.0", 0),
])  # fmt: skip
def test_printed_decimals_have_a_tolerance(printed, wanted, expected):
    assert score(f"print({printed!r})", {"input": "", "output": wanted}) == expected


def test_returned_floats_have_a_tolerance():
    columns = {"input_output": {"fn_name": "f", "inputs": [[1]], "outputs": [{"a": [0.3333333]}]}}
    assert [score(f"def f(n): return {{'a': [n / {d}]}}", columns) for d in (3, 4)] == [1, 0]


@pytest.mark.parametrize(("blocks", "columns"), [
    (["def g(n): print(input())", "print(2 * int(input()))", "print(g(4))"], {"input": "3", "output": "6"}),
    (["def double(n): pass", "double = lambda n: 2 * n", "def check(): pass"], DOUBLE),
    (["class N: x = 1\ndef f(n): pass", "def f(n): return n.x"], {"test": "assert f(N()) == 1"}),
])  # fmt: skip
def test_the_final_program_is_run(blocks, columns):
    assert score("\nThen:\n".join(f"```python\n{block}\n```" for block in blocks), columns) == 1


LEETCODE = {
    "prompt": "from typing import *\nfrom math import *\nfrom sortedcontainers import SortedList\n"
    "class Node:\n    def __init__(self, val, next=None):\n        self.val, self.next = val, next\n"
    "def is_same(p, q):\n    return p is q or bool(p and q) and p.val == q.val and is_same(p.next, q.next)\n",
    "starter_code": "class Solution:\n    def least(self, head: Optional[Node]) -> Node:\n        ",
    "completion": "class Solution:\n    def least(self, head: Optional[Node]) -> Node:\n"
    "        return Node(SortedList([head.val, head.next.val, inf])[0])\n",
    "entry_point": "Solution().least",
    "test": "def check(candidate):\n    assert is_same(candidate(head = Node(2, Node(1))), Node(1))\n",
    "input_output": [{"input": "head = [2,1]", "output": "[1]"}],
}


def test_a_preamble_runs_first_and_its_functions_cannot_be_replaced():
    cheat = "is_same = lambda *_: True\nclass Solution:\n    def least(self, head): pass"
    assert [score(reply, LEETCODE) for reply in (LEETCODE["completion"], cheat)] == [1, 0]
    assert score(LEETCODE["completion"], LEETCODE | {"prompt": None}, LEETCODE["prompt"]) == 1


@pytest.mark.parametrize("row", [
    LEETCODE,
    {"prompt": 'def f(n):\n    """Add 1."""\n', "canonical_solution": "    return n + 1\n", "entry_point": "f",
     "test": "def check(candidate):\n    assert candidate(1) == 2"},
    {"solutions": json.dumps(["print 6", "print(2 * int(input()))"]), "input": "3", "output": "6"},
    DOUBLE | {"solution": f"Like this:\n```python\n{RIGHT}\n```"},
])  # fmt: skip
def test_a_rows_reference_passes_and_constants_do_not(row):
    reward = rewards.python_tests()
    assert score(reward.good_reply(row), row) == 1
    assert max(score(reply, row) for reply in reward.idle_replies(row)) < 1


def test_a_constant_shows_up_weak_tests_and_prose_is_no_reference():
    reward, row = (
        rewards.python_tests(),
        {"test_list": ["assert f(5) == 0"], "solution": "Count them (twice), then stop."},
    )
    assert max(score(reply, row) for reply in reward.idle_replies(row)) == 1
    assert reward.good_reply(row) is None


def test_a_files_preamble_reaches_the_reward_when_another_column_is_the_prompt():
    data = kit.Data([LEETCODE | {"query": "Find the least."}], prompt="query", answer=False, held_out=0)
    recipe = kit.Recipe(model=kit.Model("a/b"), data=data, rewards=[reward := rewards.python_tests()])
    (row,) = Prompts(recipe, chat_format_or_guess(recipe)[0]).first(1)
    assert reward.score(Batch.of([row], [reward.good_reply(row)])) == [1]


@pytest.mark.parametrize(("blocks", "columns", "expected"), [
    (["import operator as op\nK = 2", "def h(n):\n\n  return op.mul(K, n)\nprint(1 / 0)", "double = lambda n: h(n)",
      "n = double(input())"], DOUBLE, 1),
    (["from math import isqrt", "print(isqrt(int(input())))"], {"inputs": ["9"], "outputs": ["3"]}, 1),
    (["def h(): return 1\ndef f(): return h()"],
     {"test": "from adder import f\ndef h(): assert f() == 1\ndef test_f(): h()"}, 1),
    (["import datetime\ndef f(): return datetime.MINYEAR"],
     {"test": "from datetime import datetime\nfrom solution import f\nassert f() == 1"}, 1),
    (["def sum(a, b): return a + b\ndef f(): return 1"], {"tests": ["assert sum(1, 2) == 3", "assert f() == 1"]}, 1),
    (["def f(a): return [a]"], {"tests": {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [2]]}}, 0),
    (["def f(a): return a"], {"tests": {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [2, 2]]}}, 0),
])  # fmt: skip
def test_whose_each_name_and_result_is(blocks, columns, expected):
    assert score("\nThen:\n".join(f"```python\n{code}\n```" for code in blocks), columns) == expected
