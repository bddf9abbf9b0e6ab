"""A reply that makes a reward fail must not outrank a wrong one. An outage abstains."""

import socket
import time
import urllib.error

import aiohttp
import httpx
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from kit import rewards
from kit.core.episodes import Episode
from kit.evaluation.pairs import pair_overall, pair_reward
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


def test_hangs_in_a_row_cost_only_their_own_scores_unless_the_reward_is_down():
    assert totals([parses], ["hang"] * 4 + ["1", "3"], timeout=0.1) == [1] * 5 + [3]
    calls = []
    scored = Scorer(Bundle([lambda completion: time.sleep(calls.append(completion) or 60)]), 0.1)(
        Batch([""] * 6, list("abcdef"))
    )
    assert calls == [*"abc", "OK"] and [bool(each.faults) for each in scored] == [True] * 3 + [False] * 3


def test_a_part_that_abstains_gives_no_advantage_and_no_verdict():
    def in_parts(completion):
        return {"form": 1, "judge": float(completion) if completion else None}

    assert totals([in_parts], ["0", "1", ""]) == [1, 2, 1.5]

    def replies(texts):
        scored = Scorer(Bundle([in_parts]), 60)(Batch([""] * len(texts), texts))
        return [{"rewards": each.scores, "reward": each.scores["in_parts"]} for each in scored]

    stages = {"before": replies(["", "1"]), "after": replies(["1", "1"])}
    for paired in (pair_overall(stages, "reward"), pair_reward(stages, "in_parts")):
        assert (paired.low["before"], paired.high["before"], paired.lost) == ([1, 2], [2, 2], 1)


def test_a_crash_in_the_fallback_for_an_outage_is_the_replys():
    def falls_back(completion):
        try:
            raise ConnectionRefusedError
        except ConnectionError:
            return float(completion)

    assert totals([falls_back], ["1", "3", "garbage"]) == [1, 3, 1]


def test_other_rewards_cannot_lift_a_crash_but_still_rank_replies_that_all_crashed():
    def is_long(completion):
        return len(completion)

    assert totals([parses, is_long], ["1", "3", "long garbage"]) == [2, 4, 2]
    assert totals([parses, is_long], ["junk", "long garbage"]) == [4, 12]


def test_a_declared_score_is_kept_but_not_in_an_outage():
    assert totals([rewards.reward(parses, on_failure=5)], ["1", "3", "garbage", "down"]) == [1, 3, 5, 3]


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
    outages += [urllib.error.URLError(ConnectionRefusedError()), httpx.RemoteProtocolError("")]
    outages += [requests.ConnectionError(), requests.exceptions.RetryError(), aiohttp.ServerDisconnectedError()]
    assert all(map(is_outage, outages))
    assert not any(map(is_outage, [answered(400), answered(500), BrokenPipeError(), TimeoutError(), ValueError()]))
