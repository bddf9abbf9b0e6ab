"""Which column `kit new` may guess to be the gold, and how it compares prices."""

import json

import pytest

from kit import Data
from kit.scaffold.detection import task_of
from kit.scaffold.source_head import SourceHead
from kit.support.errors import UsageError


@pytest.fixture
def task(tmp_path):
    def detect(columns):
        rows = [{"question": f"What is item {n}?"} | columns(n) for n in range(30)]
        (file := tmp_path / "rows.json").write_text(json.dumps(rows))
        return task_of(SourceHead(Data(str(file))))

    return detect


@pytest.mark.parametrize("columns", [
    lambda n: {"context": {"contexts": [f"Text {n}."]}, "long_answer": f"So {n}.", "final_decision": "yn"[n % 2]},
    lambda n: {"mc1_targets": {"choices": ["x", f"y{n}"], "labels": [1, 0]}},
    lambda n: {"passage": f"Text {n}"},
    lambda n: {"details": {"page": n}, "verdict": "yn"[n % 2]},
    lambda n: {"correct": "abc"[n % 3], "category": "xy"[n % 2]},
])  # fmt: skip
def test_a_gold_is_not_guessed_from_its_shape_alone(task, columns):
    with pytest.raises(UsageError, match=r"--set data\.answer=COLUMN"):
        task(columns)


def test_a_lone_record_is_the_gold_and_prices_are_numbers(task):
    assert task(lambda n: {"details": {"page": n}, "passage": "Text"}) == "json"
    assert task(lambda n: {"answer": [f"{n},50 €", f"{n + 1}.000 €", f"{n},- €"][n % 3]}) == "maths"
