"""Where a run's time went, how much of its sampling taught nothing, and the setting that would help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kit.runs.folder import Record
from kit.runs.records import RunRecord

_PHASES = {"sampling": "sample_seconds", "scoring": "score_seconds", "updating": "update_seconds"}
_MUCH = 0.4  # of the time, or of the tokens
_NEARLY_EMPTY = 0.25


@dataclass(frozen=True)
class Summary:
    phases: list[tuple[str, str, float]]
    """Each one's name, its time in words, and its share."""
    facts: list[str]
    advice: list[str]


def summarise(metrics: Sequence[Record], info: RunRecord) -> Summary | None:
    """Summarise where a run's time went. Steps that an earlier release took have times, but no counts."""
    seconds = {name: _total(metrics, key) for name, key in _PHASES.items()}
    if not (whole := sum(seconds.values())):
        return None
    shares = {name: value / whole for name, value in seconds.items()}
    counted = [line for line in metrics if "sampled_tokens" in line]
    return Summary(
        phases=[(name, in_words(seconds[name]), shares[name]) for name in _PHASES],
        facts=list(_facts(counted, info, is_partial=len(counted) < len(metrics))),
        advice=list(_advice(counted, info, shares)),
    )


def caveat(infos: Sequence[RunRecord]) -> str | None:
    """A caveat to show beside the curves of these runs."""
    settings = [info.recipe.grpo for info in infos]
    if not any(grpo.select == "learnable" or grpo.resample_tied for grpo in settings):
        return None
    return (
        "With grpo.select or grpo.resample_tied, the rewards and the share of tied groups are those of the groups "
        "that were kept, and not the model's level. For a curve of that, train with eval.every."
    )


def _facts(lines: Sequence[Record], info: RunRecord, is_partial: bool) -> Iterator[str]:
    if not (tokens := _total(lines, "sampled_tokens")):
        return
    yield (
        f"{f'In the last {len(lines):,} steps, ' if is_partial else ''}{_total(lines, 'sampled_completions'):,} "
        f"completions and {tokens:,} tokens were sampled, and {_total(lines, 'trained_tokens'):,} tokens trained on."
    )
    yield f"{_tied_share(lines):.0%} of the sampled tokens were in tied groups, which teach nothing."
    if at_once := _at_once(lines):
        room = f", and has room for {most}" if (most := info.plan.max_sequences) else ""
        iterations = _total(lines, "decode_iterations")
        yield f"In {iterations:,} decode iterations, the sampler averaged {at_once:.1f} sequences at once{room}."


def _advice(lines: Sequence[Record], info: RunRecord, shares: dict[str, float]) -> Iterator[str]:
    grpo, plan = info.recipe.grpo, info.plan
    if _tied_share(lines) > _MUCH and grpo.select != "learnable":
        others = " --set grpo.resample_tied=0" if grpo.resample_tied else ""
        yield f"To spend that sampling on prompts that teach: --set grpo.select=learnable{others}"

    # A CPU pays for each sequence, so only a GPU gains from more at once.
    at_once, most = _at_once(lines), plan.max_sequences
    if plan.hours and shares["sampling"] > _MUCH and at_once and at_once < _NEARLY_EMPTY * most:
        yield (
            "The GPU decodes many sequences in little more time than a few. To fill it, raise grpo.prompts_per_step "
            "and take fewer steps."
        )
    if shares["scoring"] > _MUCH:
        yield "The rewards take much of the time. One that waits on a server or a program can be an `async def`."
    if shares["updating"] > _MUCH and grpo.beta:
        needing = [name for name in ("refresh_reference_every", "use_bias_correction_kl") if getattr(grpo, name, None)]
        without = "".join(f", and without grpo.{name}," for name in needing)
        yield f"With grpo.beta=0{without} there is no reference pass, and tied groups are not computed."


def _tied_share(lines: Sequence[Record]) -> float:
    return _total(lines, "tied_tokens") / max(_total(lines, "sampled_tokens"), 1)


def _at_once(lines: Sequence[Record]) -> float | None:
    known = [line for line in lines if line.get("decode_iterations")]
    return _total(known, "sampled_tokens") / _total(known, "decode_iterations") if known else None


def _total(lines: Sequence[Record], key: str) -> Any:
    return sum(line.get(key) or 0 for line in lines)


def in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
