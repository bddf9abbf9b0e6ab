import json

import pytest

import kit
from kit import Sandbox, rewards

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
    ):
        assert score(RIGHT, {"test_list": tests}) is None
