"""Reward drift: whether a reward still gives stored replies the scores that it gave them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from kit.recipe.bundle import Bundle, Member
from kit.rewards.base import PART, Batch
from kit.rewards.scoring import Scored, Scorer
from kit.support.text import redact, shorten

_CHANCE = 1 / 3000  # for each of three tests, so noise alone is refused in under 1 of 1,000 resumes
_ENOUGH_SCORES = 256  # of a noisy reward: the fewer the replies, the more often each is scored


class Stored(NamedTuple):
    """Replies as they were scored together, and what they got."""

    batch: Batch
    scored: Sequence[Scored]
    state: Mapping[str, Any] = {}
    """The `trainer_state` of a rollout's step."""


class Drift(NamedTuple):
    kind: Literal["none", "unproven", "unreplayable", "changed"]
    """Unproven: noise or failures hide the answer. Unreplayable: it is down, or needs what a run does not store."""
    example: str = ""


class _Pair(NamedTuple):
    batch: int
    reply: int
    key: str
    old: float | None
    new: float | None


def drift_of(member: Member, stored: Sequence[Stored], timeout: float, *, is_noisy: bool = False) -> Drift:
    """Score the replies again. Only a reward that disagrees with the record is asked more than once.

    `is_noisy` says that it may disagree by chance, although it agrees with itself here.
    """
    name = member.name
    now = [_score(member, each, timeout) for each in stored]
    pairs, failures, is_whole = [], [], True
    for b, each in enumerate(stored):
        for i, (old, new) in enumerate(zip(each.scored, now[b], strict=True)):
            if name in old.failures or name in new.failures:
                is_whole &= name in old.failures and name in new.failures
                failures += [] if name in old.failures else [new.failures[name]]
            else:
                keys = [key for key in old.scores if key.partition(PART)[0] == name]
                pairs += [_Pair(b, i, key, old.scores[key], new.scores.get(key)) for key in keys]
    if failures and not pairs:
        return Drift("unreplayable", f"it now fails on every reply that it had scored: {failures[0]}")
    if not (differing := [pair for pair in pairs if not _is_close(pair.old, pair.new)]):
        return Drift("none" if is_whole else "unproven")

    again = [_score(member, each, timeout) for each in stored]
    otherwise = [_score_otherwise(member, each, timeout) for each in stored]
    is_steady = all(map(_agree, now, again))

    # The held-out stages share a seed, and so their noise: each prompt counts once.
    own = {(str(stored[pair.batch].state), pair.reply): pair for pair in pairs if pair.key == name}.values()
    repeats = 0 if is_steady else _ENOUGH_SCORES // max(len(own), 4) - 2
    tries = [now, again, *([_score(member, each, timeout) for each in stored] for _ in range(repeats))]

    def stands_out(scores: Sequence[Sequence[Scored]]) -> bool:
        return _exceeds_noise([[each[p.batch][p.reply].scores[name] for each in (scores, *tries)] for p in own])

    if not all(map(_agree, now, otherwise)) if is_steady else stands_out(otherwise):
        return Drift("unreplayable")
    if (is_noisy or not is_steady) and not stands_out([each.scored for each in stored]):
        return Drift("unproven")
    worst = max(differing, key=lambda pair: abs((pair.old or 0) - (pair.new or 0)))
    reply = shorten(redact(stored[worst.batch].batch.texts[worst.reply]), 80)
    part = "" if worst.key == name else f" for {worst.key}"
    return Drift("changed", f"the reply {reply!r} scored {worst.old}{part}, and now scores {worst.new}")


def _score(member: Member, stored: Stored, timeout: float) -> list[Scored]:
    scorer = Scorer(Bundle([member.function]), timeout)
    vars(scorer.state).update(stored.state)
    ((alone, _, _),) = scorer.bundle  # a second reward of one name has a suffix only in its own bundle

    def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
        return {member.name + key.removeprefix(alone): value for key, value in values.items()}

    return [one._replace(scores=renamed(one.scores), failures=renamed(one.failures)) for one in scorer(stored.batch)]


def _score_otherwise(member: Member, stored: Stored, timeout: float) -> list[Scored]:
    """Score with other values for all that a run does not store: token ids, the rest of the batch, `max_steps`."""
    batch, scored = stored.batch, []
    extra = int(batch.is_multi_turn)  # nor does it store how many tokens answered the model
    ids = [[(37 * (i + j)) % 256 for j in range(len(own) + extra)] for i, own in enumerate(batch.completion_ids or ())]
    masks = [[1] * (len(own) - extra) + [0] * extra for own in ids]
    state = {**stored.state, "max_steps": stored.state.get("global_step", 0) + 1}
    other = replace(batch, completion_ids=ids, loss_masks=masks)
    for group in batch.groups:
        scored += _score(member, Stored(other.only(*group), (), state), timeout)
    return scored


def _agree(first: Sequence[Scored], second: Sequence[Scored]) -> bool:
    both = zip(first, second, strict=True)
    return all(_is_close(score, other.scores.get(key)) for one, other in both for key, score in one.scores.items())


def _exceeds_noise(rows: Sequence[Sequence[float | None]]) -> bool:
    """Permutation tests on each reply's (old, new, new, ...): the old scores are higher, lower, or further out."""
    scores = np.array([row for row in rows if None not in row], dtype=float)
    if not scores.size or not (centred := scores - scores.mean(1, keepdims=True)).any():
        return False
    rates = 2.0 ** np.arange(-4, 12, 0.5)[:, None, None] / abs(centred).max()
    for values in (centred, -centred, abs(centred)):
        # Chernoff's bound on the chance of so large a sum, were the old score any one of its row.
        bounds = (np.logaddexp.reduce(rates * (values - values[:, :1]), 2) - math.log(scores.shape[1])).sum(1)
        if bounds.min() < math.log(_CHANCE) and values.sum(0).argmax() == 0:  # replies may share one draw
            return True
    return False


def _is_close(old: float | None, new: float | None) -> bool:
    """Within float32's rounding, which differs between machines."""
    return old is new if old is None or new is None else math.isclose(old, new, rel_tol=1e-5, abs_tol=1e-7)
