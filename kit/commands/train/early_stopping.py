"""Early stopping, by `eval.patience`. It reads metrics.jsonl and the checkpoints, so resuming needs no other state."""

from collections.abc import Sequence

from kit.core.episodes import ROUNDING
from kit.recipe import Recipe
from kit.runs.folder import Record, RunFolder
from kit.runs.records import PickedRecord


def held_out_scores(metrics: Sequence[Record]) -> list[float]:
    """The held-out scores so far. An evaluation that was skipped, or scored nothing, does not count."""
    return [line["held_out"] for line in metrics if line.get("held_out") is not None]


def has_stalled(scores: Sequence[float], patience: int | None) -> bool:
    """Whether none of the last `patience` scores beats the best before them."""
    if not patience or len(scores) <= patience:
        return False
    return max(scores[-patience:]) <= max(scores[:-patience]) + ROUNDING


def has_result(run: RunFolder, recipe: Recipe) -> bool:
    """Whether training is over, and the final weights are those that the recipe now asks for."""
    metrics, patience = run.metrics(), recipe.eval.patience
    is_over = len(metrics) == run.info().recipe.grpo.steps or has_stalled(held_out_scores(metrics), patience)
    return run.has_final_weights and is_over and bool(run.info().picked) == bool(patience)


def pick(run: RunFolder, patience: int) -> PickedRecord:
    """The step to keep. With no whole checkpoint that has a score, it is the last."""
    metrics, best = run.metrics(), run.checkpoints.best_whole()
    scores = held_out_scores(metrics)
    return PickedRecord(
        step=best or len(metrics),
        last_step=len(metrics),
        evaluations=0 if best is None else len(scores),
        stalled=has_stalled(scores, patience),
    )
