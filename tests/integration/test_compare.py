import html
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import kit
from kit.evaluation.halves import half_of
from kit.evaluation.intervals import interval_over_seeds, paired_interval
from kit.report import charts
from tests.integration.test_report import NASTY
from tests.support import climbing, tiny

OLD_RUN = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def coverage(seeds, spread, same_runs, is_graded, trials=200):
    """How often the interval holds a true difference of 0, on 64 prompts. `spread` is the seeds', in logits."""
    rng, hits = np.random.default_rng(0), 0

    def runs(difficulty, spread):
        ability = difficulty + rng.normal(0, spread, (seeds, 1))
        noisy = ability + rng.logistic(size=ability.shape)
        return expit(noisy) if is_graded else (noisy > 0).astype(float)

    for _ in range(trials):
        difficulty = rng.normal(0, 1.5, 64)
        before = runs(difficulty, 0)[[0] * seeds] if same_runs else runs(difficulty, spread / 3)
        low, high = interval_over_seeds(before, runs(difficulty, spread), same_runs)
        hits += low <= 0 <= high
    return hits / trials


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "least"), [(2, 0.86), (5, 0.9)])
def test_the_interval_over_seeds_covers_about_95_percent(seeds, least):
    covered = [coverage(seeds, *case) for case in itertools.product([0, 1], [True, False], [True, False])]
    assert min(covered) > least and 0.92 < np.mean(covered) < 0.975


def test_with_one_seed_it_is_the_interval_over_prompts():
    before, after = [0, 1, 0, 0, 1, 0], [1, 1, 0, 1, 1, 0]
    assert interval_over_seeds([before], [after], True) == pytest.approx(paired_interval(before, after))


@pytest.fixture
def train(model, monkeypatch):
    climbing.install(monkeypatch)

    def trained(name, rate, seed=0, **changes):
        changes |= {"grpo.learning_rate": rate, "grpo.seed": seed}
        return kit.train(climbing.recipe(model).replace(changes), name, check=False)

    return trained


def test_a_default_and_the_same_value_after_an_override_are_one_setting(train, model):
    as_written = climbing.recipe(model).replace(grpo=kit.GRPO(steps=2, max_new_tokens=100, learning_rate=1))
    kit.train(as_written, "a", check=False)
    kit.train(as_written.replace({"grpo.seed": 1}), "b", check=False)
    compared = kit.compare("a", "b")
    assert list(compared.runs[0]["settings"]) == ["grpo.seed"] and [g["seeds"] for g in compared.groups] == [2]


def test_seeds_are_grouped_and_each_setting_is_set_against_the_best(train):
    runs = [train(f"{rate}-{seed}", rate, seed) for rate in (1, 20, 19.99) for seed in (0, 1, 2)]
    comparison = kit.compare(*runs, runs[0])
    best, close, far = comparison.groups
    assert [(group["label"], group["seeds"]) for group in comparison.groups] == [
        ("learning_rate=20.0", 3), ("learning_rate=19.99", 3), ("learning_rate=1.0", 3),
    ]  # fmt: skip
    finals = [run.evaluation.record["overall"]["reward"]["after"] for run in runs]
    judged = [[reply["reward"] for reply in half_of(tiny.lines(run, "replies/after"), picking=False)] for run in runs]
    assert best["is_best"] and best["result"]["after"] == pytest.approx(np.mean(judged[3:6]))
    assert far["against_best"]["gain"] == pytest.approx(np.mean(judged[:3]) - np.mean(judged[3:6]))
    assert far["against_best"]["gain_high"] < 0 < close["against_best"]["gain_high"]
    assert "cannot be told from learning_rate=19.99." in str(comparison)
    assert comparison.runs[3]["against_first"]["gain"] == pytest.approx(finals[3] - finals[0])


def test_what_does_not_compare_is_not_ranked_and_a_repeat_is_no_seed(train):
    other_reward = train("other-reward", 1, rewards=[(climbing.height, 100)])
    other_data = train("other-data", 30, **{"data.source": [{"prompt": f"else {i}"} for i in range(60)]})
    comparison = kit.compare(other_reward, train("a", 1), train("again", 1), other_data, train("b", 9), OLD_RUN)
    ranks = [(group["runs"][0], group["is_best"], bool(group["against_best"])) for group in comparison.groups]
    assert ranks[:3] == [("b", True, False), ("a", False, True), ("again", False, True)]
    assert ranks[3:] == [(name, False, False) for name in ("other-reward", "other-data", str(OLD_RUN))]
    assert "measure differ: 3." in str(comparison)


def test_the_page_has_every_run_by_step_and_by_time_and_text_stays_text(cli, train):
    runs = [train("a", 1, **{"data.system": "<b>$x$"}), train("<i>b", 9), train("unfinished", 9, 1)]
    info = json.loads((runs[0].path / "run.json").read_text())
    info["recipe"]["data"]["system"] = NASTY
    (runs[0].path / "run.json").write_text(json.dumps(info))
    (runs[2].path / "eval.json").unlink()
    assert "1 of 2" in cli("compare", *(run.path for run in runs), OLD_RUN, "--html", "pages/all.html").out
    page = Path("pages/all.html").read_text()
    assert page.count("<svg") == 2 and "seconds of training" in page
    assert not re.search(r'<script|<i>|\x1b|(?:src|href)="(?!#)', page)
    assert NASTY.replace("\x1b", "\\x1b") in html.unescape(page)
    assert cli("compare", "a", "--html", "pages").code == 2


def test_time_is_the_sum_of_the_steps():
    metrics = [{"step": step, "seconds": 120, "reward": step / 10} for step in (1, 2, 3)]
    (axes,) = charts.overlaid([("red", [metrics])], by_time=True).axes
    assert axes.collections[0].get_segments()[0].tolist() == [[2, 0.1], [4, 0.2], [6, 0.3]]
    assert axes.get_xlabel() == "minutes of training"
