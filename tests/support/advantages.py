"""Other advantages than GRPO's, as changes to the tiny recipe."""

from dataclasses import replace

from kit.training.objective import Objective
from tests.support import tiny


def maxrl(rewards):
    mean = sum(rewards) / len(rewards)
    return [(reward - mean) / mean for reward in rewards]


def first_token(completion_ids):
    """On another scale than `low_tokens`, and it abstains now and then."""
    return [ids[0] if ids[0] % 5 else None for ids in completion_ids]


WEIGHTS = {"low_tokens": 2.0, "first_token": -0.5}
GDPO = {
    "rewards": [(tiny.low_tokens, 2.0), (first_token, -0.5)],
    "grpo.multi_objective_aggregation": "normalize_then_sum",
}


def vary_by_token(monkeypatch):
    """Add `mismatch` to each token's advantage, in tied groups too."""
    from tests.formulas import mismatch

    usual = Objective.with_advantages

    def varied(episode):
        tokens = zip(episode.advantages, episode.completion_ids, episode.loss_mask, strict=True)
        return replace(episode, advantages=[value + own * mismatch(token) for value, token, own in tokens])

    monkeypatch.setattr(Objective, "with_advantages", lambda *given: [group.map(varied) for group in usual(*given)])
