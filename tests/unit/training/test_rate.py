"""The rate that sets itself, on a learner whose KL is a known function of its step."""

import math
import random
import statistics

import pytest

from kit.core.episodes import Episode
from kit.recipe import Lora
from kit.training import rate

TARGET = 0.002


class Line:
    """Its weight is the distance travelled. A step of size `x` makes a KL of (slope x)^2, plus the noise."""

    def __init__(self, slope, noise=0.0, most=math.inf):
        self.slope, self.noise, self.most = slope, noise, most
        self.weight = self.began = self.measures = 0
        self.sensitivity = rate.Sensitivity()

    def copy_weights(self):
        return self.weight

    def step(self, learning_rate):
        self.began, self.weight = self.weight, self.weight + learning_rate

    def resize_step(self, start, factor):
        self.weight = start + factor * (self.weight - start)

    @property
    def moved(self):
        return (self.slope * (self.weight - self.began)) ** 2

    def measure(self):
        self.measures += 1
        return min(self.moved, self.most) + self.noise

    def steer(self, share=1.0, is_measured=True, highest=math.inf):
        taken = rate.steer(self, self.sensitivity, share, TARGET, self.measure if is_measured else None, highest)
        self.sensitivity = taken.sensitivity
        assert self.weight - self.began == pytest.approx(taken.learning_rate)
        return taken


@pytest.mark.parametrize("slope", [0.1, 10, 1e3, 1e5])
def test_the_first_step_is_on_target_and_later_ones_are_measured_once(slope):
    line = Line(slope, most=50)  # a ruined model is no further off for a larger step
    assert line.steer().step_kl == pytest.approx(TARGET) == line.moved
    line.measures = 0
    assert line.steer(share=0.5).step_kl == pytest.approx(TARGET / 4) == line.moved and line.measures == 1


@pytest.mark.parametrize("noise", [1e-4, 2 * TARGET, 0.05])
def test_rounding_is_not_taken_for_movement(noise):
    line = Line(300, noise)
    for _ in range(100):
        line.steer()
    assert line.moved == pytest.approx(TARGET, rel=0.15)


def test_steps_that_vary_tenfold_meet_the_target_on_average():
    pick, line, moves = random.Random(0), Line(300), []
    for _ in range(300):
        line.slope = 300 * 10 ** pick.uniform(-0.25, 0.25)
        moves.append(line.steer().step_kl)
    assert statistics.fmean(moves) == pytest.approx(TARGET, rel=0.2)


def test_a_step_that_goes_far_too_far_is_taken_back():
    line = Line(300)
    for _ in range(20):
        line.steer()
    line.slope *= 100
    line.steer()
    assert 0 < line.moved <= 4 * TARGET * 1.001
    line.slope /= 100
    assert [line.steer().step_kl for _ in range(20)][-1] == pytest.approx(TARGET, rel=0.05)


@pytest.mark.parametrize("broken", [math.nan, math.inf, 0.0])
def test_a_step_that_cannot_be_measured_is_undone_and_teaches_nothing(broken):
    line = Line(300)
    known = line.steer().sensitivity
    line.measure = lambda: broken
    assert line.steer() == (0, 0, known) and line.moved == pytest.approx(0)


def test_a_policy_that_has_settled_is_not_forced_to_move():
    line = Line(300)
    first = line.steer().learning_rate
    line.slope /= 1000
    assert max(line.steer().learning_rate for _ in range(100)) == pytest.approx(4 * first)


def test_a_policy_whose_outputs_saturate_gets_no_rate_that_would_ruin_its_weights():
    line, highest = Line(0.1), rate.highest_rate(2e-3, 64)
    assert [line.steer(0.5, measured, highest).learning_rate for measured in (True, False)] == [5e-4, 5e-4]


def test_with_nothing_to_measure_the_rate_stays_and_none_is_guessed():
    line = Line(300)
    assert line.steer(is_measured=False)[:2] == (0, None)
    assert line.steer().learning_rate == pytest.approx(line.steer(is_measured=False).learning_rate) != 0


def episode(advantage, mask=(1,)):
    return Episode([1], [2] * len(mask), list(mask)).with_advantage(advantage)


def test_a_part_of_the_episodes_that_have_an_advantage_is_measured():
    trained = [episode(i) for i in [0] * 8 + list(range(1, 17))]
    assert [each.advantage for each in rate.measured_part(trained)] == [3, 7, 11, 15]
    assert rate.measured_part(trained[:8]) == [] and len(rate.measured_part(trained[:9])) == 1


def test_the_kl_is_over_the_models_own_tokens():
    assert rate.kl_between([episode(1, (1, 0, 1))], [[-1.0, -2.0]], [[-1.2, -9.0, -2.0]]) == pytest.approx(0.01)


@pytest.mark.parametrize(("lora", "hidden", "expected"), [
    (Lora(rank=16), 576, 1.8e-3), (Lora(rank=64, alpha=16), 576, 1.8e-3), (Lora(rank=32), 576, 9.1e-4),
    (Lora(rank=1), 576, 3.6e-3), (Lora(rank=16), 5120, 6.1e-4), (None, 1536, 5.6e-5),
])  # fmt: skip
def test_the_warm_starts_rate_falls_with_alpha_and_width(lora, hidden, expected):
    assert rate.supervised_rate(lora, hidden) == rate.ceiling_for(lora, hidden, is_trained=True) == expected
