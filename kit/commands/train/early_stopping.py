"""`eval.patience`. All is worked out from metrics.jsonl and the checkpoints, so resuming needs no state of its own."""

from collections.abc import Sequence

from kit.core.episodes import ROUNDING
from kit.recipe import Recipe
from kit.runs.folder import Record, RunFolder


def held_out_scores(metrics: Sequence[Record]) -> list[float]:
    """An evaluation that was skipped, or scored nothing, does not count."""
    return [line["held_out"] for line in metrics if line.get("held_out") is not None]


def has_stalled(scores: Sequence[float], patience: int | None) -> bool:
    """Whether none of the last `patience` scores beats the best before them."""
    if not patience or len(scores) <= patience:
        return False
    return max(scores[-patience:]) <= max(scores[:-patience]) + ROUNDING


def is_over(metrics: Sequence[Record], recipe: Recipe) -> bool:
    return len(metrics) == recipe.grpo.steps or has_stalled(held_out_scores(metrics), recipe.eval.patience)


def has_result(run: RunFolder, recipe: Recipe) -> bool:
    """Whether training is over, and the final weights are those that the recipe now asks for."""
    is_picked = bool(run.info().get("picked"))
    return run.has_final_weights and is_over(run.metrics(), recipe) and is_picked == bool(recipe.eval.patience)


def pick(run: RunFolder) -> Record:
    """As run.json records it. With no whole checkpoint that has a score, the result is the last step's."""
    metrics, best = run.metrics(), run.checkpoints.best_whole()
    evaluations = 0 if best is None else len(held_out_scores(metrics))
    return {"step": best or len(metrics), "last_step": len(metrics), "evaluations": evaluations}
