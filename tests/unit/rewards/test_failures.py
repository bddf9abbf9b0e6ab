"""A reply that makes a reward fail must not outrank a wrong one. An outage abstains."""

import socket
import time
import urllib.error

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit import rewards
from kit.core.episodes import Episode
from kit.recipe import Bundle
from kit.rewards.base import Batch
from kit.rewards.scoring import Scorer
from kit.rewards.totals import group_totals
from kit.support.outage import is_outage


def parses(completion):
    if completion == "hang":
        time.sleep(60)
    if completion == "down":
        raise ConnectionRefusedError
    return float(completion)


async def parses_later(completion):
    return parses(completion)


def parses_all(completions):
    return list(map(parses, completions))


def totals(bundle, texts, timeout=60):
    bundle = Bundle(bundle)
    scored = Scorer(bundle, timeout)(Batch([""] * len(texts), texts))
    return group_totals(bundle, [Episode([], **each._asdict()) for each in scored])


@pytest.mark.parametrize(
    "reward",
    [
        parses,
        parses_later,
        parses_all,
        rewards.reward(parses, isolated=True),
        rewards.gate(parses, when=lambda completion: 1),
    ],
)
def test_a_crash_ranks_last_and_an_outage_abstains(reward):
    assert totals([reward], ["1", "3", "garbage", "down"]) == [1, 3, 1, 2]


def test_a_hang_ranks_last():
    assert totals([parses], ["1", "3", "hang"], timeout=0.2) == [1, 3, 1]


def test_other_rewards_cannot_lift_a_crash_but_still_rank_replies_that_all_crashed():
    def is_long(completion):
        return len(completion)

    assert totals([parses, is_long], ["1", "3", "long garbage"]) == [2, 4, 2]
    assert totals([parses, is_long], ["junk", "long garbage"]) == [4, 12]


def test_a_declared_score_is_kept():
    assert totals([rewards.reward(parses, on_failure=2)], ["1", "3", "garbage"]) == [1, 3, 2]


@given(st.lists(st.tuples(st.none() | st.integers(-3, 3), st.integers(-3, 3)), min_size=2), st.integers(-2, 2))
def test_no_crash_outranks_a_reply_that_was_scored(scores, weight):
    group = [
        Episode([], scores={"parses": a, "parses_all": b}, faults=("parses",) if a is None else ()) for a, b in scores
    ]
    ranked = list(zip(group, group_totals(Bundle([(parses, weight), parses_all]), group), strict=True))
    assert all(ours <= theirs for a, ours in ranked for b, theirs in ranked if a.faults and not b.faults)


def answered(status):
    request = httpx.Request("GET", "http://127.0.0.1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


def test_an_outage_is_known_from_any_client():
    with socket.socket() as closed, pytest.raises(httpx.ConnectError) as refused:
        closed.bind(("127.0.0.1", 0))
        httpx.get(f"http://127.0.0.1:{closed.getsockname()[1]}", trust_env=False)
    outages = [refused.value, answered(429), urllib.error.HTTPError("", 503, "", {}, None), socket.gaierror()]
    assert all(map(is_outage, outages))
    assert not any(map(is_outage, [answered(400), answered(500), BrokenPipeError(), TimeoutError(), ValueError()]))
