"""Estimates of a run's time."""

import pytest

from kit.training.pace import Pace, least_seconds, steps_that_fit


@pytest.mark.parametrize(("seconds", "steps"), [(-5, 0), (4, 0), (6, 1), (104, 10), (106, 11)])
def test_the_steps_are_those_that_end_nearest_to_the_time(seconds, steps):
    assert steps_that_fit(lambda count: 10 * count, seconds) == steps


def test_a_round_is_paid_for_once_and_the_first_update_is_not_typical():
    pace = Pace(period=4)
    pace.add({"step": 1, "sample_seconds": 20, "score_seconds": 4, "sampled_completions": 8}, 90)
    pace.add({"step": 2}, 2)
    assert [pace.of_steps(count, in_hand=2) for count in (2, 3, 6, 7)] == [4, 30, 36, 62]


@pytest.mark.parametrize("at_once", [1, 16, 200])
def test_an_evaluation_is_never_thought_longer_than_it_is_and_its_pace_shows_early(at_once):
    warm_up, total = 60, 200  # in each wave, the episodes end evenly over its 10 seconds
    ends = [warm_up + 10 * (i + 1) / at_once for i in range(total)]
    guesses = [least_seconds(ends[0], now, i + 1, total, at_once) for i, now in enumerate(ends)]
    assert max(guesses) <= ends[-1] == guesses[-1]
    assert at_once == total or guesses[total // 4] > 0.8 * ends[-1]
