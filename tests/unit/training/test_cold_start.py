"""When a start is cold, and when a warm start has done enough."""

import pytest

from kit import rewards
from kit.core.episodes import Episode, Group
from kit.runs.records import ProbeRecord
from kit.training import cold_start


def right(completion, answer): ...


def brief(completion): ...


@pytest.mark.parametrize(
    ("scores", "is_at_bottom"),
    [([0, 0], True), ([0.5, 0.5], True), ([0, 0.5], False), ([1, 1], False), ([None, None], False)],
)
@pytest.mark.parametrize("task", [rewards.json_fields(), right])
def test_only_the_tasks_own_reward_says_whether_a_group_ties_at_the_bottom(recipe, task, scores, is_at_bottom):
    episodes = [Episode([], scores={task.__name__: score, "brief": i}) for i, score in enumerate(scores)]
    probe = cold_start.probe_of([Group({"answer": "a"}, episodes)], recipe.replace(rewards=[task, brief]), top=1)
    assert (probe.at_bottom, probe.varied) == (is_at_bottom, scores == [0, 0.5])


@pytest.mark.parametrize(
    ("at_bottom", "varied", "is_cold"),
    [(13, 3, True), (10, 0, True), (4, 2, True), (10, 3, False), (3, 0, False), (0, 0, False), (10, None, False)],
)
def test_a_start_is_cold_if_it_nearly_always_fails_or_is_sure_and_often_wrong(at_bottom, varied, is_cold):
    assert cold_start.is_cold(ProbeRecord(step=0, groups=16, at_bottom=at_bottom, varied=varied, score=0)) == is_cold


@pytest.mark.parametrize(
    ("bottom_and_varied", "ends"),
    [
        ([(25, 0)] * 9, False),
        ([(25, 0), (3, 30)], True),
        ([(25, 0)] + [(12, 0)] * 4, True),
        ([(12, 0), (8, 28), (8, 24), (8, 20), (8, 16)], False),
    ],
    ids=["unmoved", "in doubt", "as good as it gets", "rising, though still below its start"],
)
def test_when_teaching_ends_for_a_model_that_was_sure_and_wrong(bottom_and_varied, ends):
    probes = [
        ProbeRecord(step=0, groups=40, at_bottom=low, varied=varied, score=1 - (low + varied / 2) / 40)
        for low, varied in bottom_and_varied
    ]
    assert bool(cold_start.why_enough(probes)) == ends


@pytest.mark.parametrize(
    ("at_bottom", "reason"),
    [
        ([40] * 9, None),
        ([40, 36, 37, 38, 37, 36], None),
        ([40, 30, 20, 10, 5], None),
        ([40, 30, 4], "few groups"),
        ([40, 20, 21, 22], None),
        ([40, 20, 21, 22, 20], "did not improve"),
        ([40, 20, 21, 22, 19], None),
    ],
)
def test_teaching_ends_when_few_groups_tie_or_on_a_plateau_but_not_on_a_flat_start(at_bottom, reason):
    probes = [ProbeRecord(step=0, groups=40, at_bottom=count, score=1 - count / 40) for count in at_bottom]
    found = cold_start.why_enough(probes)
    assert reason in found if reason else found is None


def test_probes_come_at_growing_intervals():
    assert list(filter(cold_start.is_probe_due, range(200))) == [15, 35, 60, 90, 125, 165]
