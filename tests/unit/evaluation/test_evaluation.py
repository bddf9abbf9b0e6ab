import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit.evaluation.intervals import paired_interval
from kit.evaluation.pairs import pair_overall, picking_score
from kit.evaluation.results import Evaluation, about_the_run, compare_replies
from kit.runs.folder import RunFolder
from tests import scripted
from tests.support import tiny


def right_or_wrong(gained, lost):
    return lambda rng, n: (rng.choice([1, -1, 0], n, p=[gained, lost, 1 - gained - lost]), gained - lost)


DIFFERENCES = {
    "no change": right_or_wrong(0.1, 0.1),
    "rare gains": right_or_wrong(0.05, 0.0),
    "a fair gain": right_or_wrong(0.3, 0.1),
    "a large gain": right_or_wrong(0.7, 0.02),
    "graded": lambda rng, n: (rng.choice([-0.5, 0, 0.5, 1, 2.5], n, p=[0.1, 0.4, 0.2, 0.2, 0.1]), 0.5),
    "continuous": lambda rng, n: (rng.normal(0.03, 0.1, n), 0.03),
    "skewed": lambda rng, n: (rng.beta(2, 5, n) - 0.2, 2 / 7 - 0.2),
}


def coverage(kind, size, trials=500):
    rng, hits = np.random.default_rng(0), 0
    for _ in range(trials):
        differences, truth = DIFFERENCES[kind](rng, size)
        low, high = paired_interval([0.0] * size, differences.astype(float).tolist())
        hits += low <= truth <= high
    return hits / trials


@pytest.mark.parametrize("size", [8, 20, 64])
def test_the_interval_covers_about_95_percent(size):
    covered = [coverage(kind, size) for kind in DIFFERENCES]
    assert min(covered) > 0.91 and 0.94 < np.mean(covered) < 0.975


def replies(strict, lenient=None, reward=None):
    columns = zip(strict, lenient or strict, reward or strict, strict=True)
    return [
        {"rewards": {"r": r}, "reward": r or 0, "strict_accuracy": s, "lenient_accuracy": le} for s, le, r in columns
    ]


@pytest.mark.parametrize(("before", "after", "words"), [
    (replies([0] * 30), replies([1] * 20 + [0] * 10), "Better"),
    (replies([1] * 30), replies([1] * 10 + [0] * 20), "Worse"),
    (replies([0, 0]), replies([1, 1]), "Too few prompts to tell"),
    (replies([0] * 30), replies([0] * 30), "Too few prompts to tell"),
    (replies([0, 1] * 5000), replies([0, 1] * 5000), "No clear change: on 10000"),
    (replies([0, 1] * 5000), replies([0, 1] * 5000), "Any gain is under 0.0003"),
    (replies([0] * 30, [1] * 30), replies([1] * 30), "Most of that is form"),
    (replies([0] * 30), replies([0] * 30, reward=[1] * 30), "the answers do not show it"),
])  # fmt: skip
def test_verdicts(before, after, words):
    assert words in str(Evaluation(compare_replies({"before": before, "after": after})))


def totals(scores, failed=()):
    """Replies of a task with no answers. An evaluation's total counts a missing score as 0."""
    return [
        {
            "rewards": {"r": score, "other": 0.0},
            "reward": score or 0.0,
            "failures": {"r": "boom"} if i in failed else {},
        }
        for i, score in enumerate(scores)
    ]


@pytest.mark.parametrize("has_failed", [True, False])
@pytest.mark.parametrize(("missing", "verdict", "words"), [
    (8, "no verdict", "8 of 20 held-out prompts were left out"),
    (2, "too few prompts to tell", "Left out: a reward failed or abstained (2 of 20 prompts)"),
    (20, "no verdict", "20 of 20"),
])  # fmt: skip
def test_a_missing_score_is_never_a_zero(missing, has_failed, verdict, words):
    before = totals([None] * missing + [0.8] * (20 - missing), range(missing * has_failed))
    record = compare_replies({"before": before, "after": totals([0.8] * 20)})
    assert (record["verdict"], record["left_out"]) == (verdict, missing) and not record["overall"]["reward"]["gain"]
    assert words in " ".join(str(Evaluation(record)).split())


@pytest.mark.parametrize("top", [1, 5])
@pytest.mark.parametrize("has_failed", [True, False])
def test_a_verdict_holds_however_the_unscored_prompts_would_have_come_out(top, has_failed):
    def verdicts(gained):
        first = totals([top] * 25 + [0] * 103)
        second = totals([None] * 25 + [top] * gained + [0] * (103 - gained), range(25 * has_failed))
        records = [compare_replies({"before": a, "after": b}) for a, b in ((first, second), (second, first))]
        return [Evaluation(record)._sentences()[0] for record in records]

    assert all(re.match("No verdict: 25 of 128 .* how they would have come out", said) for said in verdicts(12))
    assert [said.partition(":")[0] for said in verdicts(60)] == ["Better", "Worse"]


def test_no_other_claim_rests_on_leaving_prompts_out():
    def said(**stages):
        return " ".join(Evaluation(compare_replies(stages))._sentences())

    same = [0, 1] * 500
    assert said(before=totals(same), after=totals([None] * 100 + same[100:])).startswith("No verdict")
    risen = replies([0] * 128, reward=[None] * 25 + [1] * 12 + [0] * 91)
    assert "did rise" not in said(before=replies([0] * 128, reward=[1] * 25 + [0] * 103), after=risen)
    warm, after = totals([None] * 20 + [1] * 40 + [0] * 68), totals([1] * 60 + [0] * 68)
    assert "the warm start may have made" in said(before=totals([0] * 128), warm_start=warm, after=after)


@pytest.mark.parametrize(("weight", "ends"), [(2, (-1, 11)), (-1, (-1, 5)), (0, (3, 3))])
def test_a_total_is_unknown_only_by_its_failed_term(weight, ends):
    seen = [{"rewards": {"r": score, "other": 0}, "reward": weight * score} for score in (-2, 4)]
    failed = {"rewards": {"r": None, "other": 3}, "reward": 3, "failures": {"r": "boom"}}
    paired = pair_overall({"now": [failed, *seen]}, "reward", {"r": weight})
    assert (paired.low["now"][0], paired.high["now"][0]) == ends


@pytest.mark.parametrize("start", [[0, 0, 0, 0], [0, 0, None, None]])
@pytest.mark.parametrize("failed", [(), (2, 3)])
def test_a_checkpoint_gains_nothing_by_going_unscored_on_hard_prompts(start, failed):
    honest, dodging = totals([1, 1, 0.1, 0]), totals([1, 1, None, None], failed)
    for metric in ("r", None):
        assert picking_score(totals(start), honest, metric, {}) > picking_score(totals(start), dodging, metric, {})


def test_a_reward_that_is_not_meant_for_a_row_leaves_the_verdict_alone():
    record = compare_replies({"before": totals([None, 0.0] * 20), "after": totals([None, 1.0] * 20)})
    assert (record["verdict"], record["left_out"]) == ("better", 0)


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 0.5, 0.97, 1])), min_size=1, max_size=9))
def test_an_interval_holds_the_gain_and_only_what_is_possible(pairs):
    before, after = zip(*pairs, strict=True)
    low, high = paired_interval(before, after)
    assert -1 <= low <= np.mean(after) - np.mean(before) + 1e-9 <= high + 2e-9 and high <= 1


@pytest.mark.parametrize(("warm", "says_so"), [(20, True), (5, False)])
def test_the_verdict_says_when_the_warm_start_made_the_gain(warm, says_so):
    stages = {"before": 0, "warm_start": warm, "after": 20}
    record = compare_replies({stage: replies([1] * right + [0] * (30 - right)) for stage, right in stages.items()})
    assert ("the warm start made that gain" in Evaluation(record)._sentences()[0]) == says_so


@pytest.mark.parametrize(("rights", "picked_on", "verdict", "says_so"), [
    ((0, 30, 0), None, "too few prompts to tell", True),
    ((0, 30, 15), None, "better", True),
    ((15, 30, 0), None, "worse", True),
    ((0, 30, 0), "all", "no verdict", True),
    ((0, 30, 29), None, "better", False),
])  # fmt: skip
def test_any_verdict_says_when_grpo_undid_the_warm_start(rights, picked_on, verdict, says_so):
    stages = dict(zip(["before", "warm_start", "after"], rights, strict=True))
    stages = {stage: replies([1] * right + [0] * (30 - right)) for stage, right in stages.items()}
    stages = {stage: [reply | {"prompt": [i]} for i, reply in enumerate(each)] for stage, each in stages.items()}
    record = compare_replies(stages, picked_on=picked_on) | {"mean_learning_rate": 6e-4}
    text = " ".join(Evaluation(record)._sentences())
    assert record["verdict"] == verdict
    for words in ("GRPO made the model worse", "--checkpoint warm_start", "grpo.learning_rate=2.0e-04"):
        assert (words in text) == says_so


@pytest.mark.parametrize("says_so", [True, False])
def test_the_verdict_says_when_it_is_on_new_plays_of_the_same_game(says_so):
    record = compare_replies({"before": replies([0] * 30), "after": replies([1] * 30)})
    info = RunFolder(Path(__file__).parents[2] / "fixtures/run-format-1-episodes").info()
    record |= about_the_run(info.replace(data=info.data.replace(same_game=says_so)))
    assert ("new plays of the same game" in " ".join(Evaluation(record)._sentences())) == says_so


def test_an_abstention_leaves_its_pair_out():
    record = compare_replies(
        {"before": replies([0] * 3, reward=[0, None, 0.5]), "after": replies([0] * 3, reward=[1, 1, None])}
    )
    assert {key: record["metrics"]["r"][key] for key in ("before", "after", "n")} == {"before": 0, "after": 1, "n": 1}


def test_eval_repeats_the_runs_own_result_and_takes_a_checkpoint_and_other_data(cli, trained):
    shutil.copytree(trained.path, "moved")
    recorded = trained.evaluation.record
    assert json.loads(cli("eval", "moved", "--json").out)["metrics"] == recorded["metrics"]
    earlier = json.loads(cli("eval", "moved", "--checkpoint", "4", "--json").out)["metrics"]["low_tokens"]
    assert (
        earlier["before"] == recorded["metrics"]["low_tokens"]["before"]
        and earlier != recorded["metrics"]["low_tokens"]
    )

    seen = tiny.lines(trained, "rollouts")[0]["prompt"][-1]["content"]
    other = tiny.data_file([{"prompt": prompt, "tied": False} for prompt in (seen, "new", "newer")])
    result = json.loads(cli("eval", "moved", "--data", other, "--json").out)
    assert (result["n"], result["dropped"]) == (2, {"prompt was trained on": 1})
    assert kit.Run("moved").evaluation.record == recorded
    assert "It has: " in cli("eval", "moved", "--checkpoint", "99").err


def test_strict_lenient_and_pass_at_k_count_the_right_replies(recipe, monkeypatch):
    def write(chat, request, copy):
        gold = int(chat.decode(request.token_ids).split(" +")[0].split()[-1]) + 1
        return chat.encode_reply(f"\\boxed{{{gold}}}" if copy == 2 else f"It is {gold}")

    scripted.install(monkeypatch, write)
    recipe = recipe.replace(
        {"rewards": [kit.rewards.correctness()], "eval.pass_at": 3, "eval.every": 2, "grpo.max_new_tokens": 20}
    )
    run = kit.train(recipe, "run", check=False)
    overall = run.evaluation.record["overall"]
    assert [overall[name]["after"] for name in ("strict_accuracy", "lenient_accuracy", "pass_at_k")] == [0, 1, 1]
    assert ["held_out" in line for line in run.metrics] == [False, True, False]


def test_compare_shows_what_differs_and_pairs_the_results(cli, trained):
    other = kit.train(trained.recipe.replace({"grpo.beta": 0.1}), "other", check=False)
    first, second = json.loads(cli("compare", trained.path, other.path, "--json").out)["runs"]
    assert (first["settings"], second["settings"]) == ({"grpo.beta": 0}, {"grpo.beta": 0.1})
    afters = [run.evaluation.record["overall"]["reward"]["after"] for run in (trained, other)]
    assert second["against_first"]["gain"] == pytest.approx(afters[1] - afters[0])
    assert "grpo.beta" in cli("compare", trained.path, other.path).out
