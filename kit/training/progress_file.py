"""A checkpoint's progress.json. Its keys belong to run format 1, whatever the records' fields are called."""

from pathlib import Path
from typing import Any

from kit.core.episodes import Episode, Group, Interaction
from kit.runs import files
from kit.support.strict_json import to_json
from kit.training.progress import Progress, Rest, Screened, Selection

_NAME = "progress.json"


def write(folder: Path, progress: Progress, micro_batch: int) -> None:
    batches = [[_group_record(group) for group in batch] for batch in progress.batches]
    feed = {"drawn": progress.drawn, "used": progress.used, "round": batches}
    if (selection := progress.selection) != Selection():
        waiting = [{"position": at, "step": step, **_group_record(group)} for at, step, group in selection.waiting]
        feed["selection"] = vars(selection) | {"waiting": waiting}
    files.write_text(folder / _NAME, to_json({"step": progress.step, "micro_batch": micro_batch, "feed": feed}))


def read(folder: Path) -> tuple[Progress, int]:
    """The progress, and the micro-batch that the run had come down to."""
    saved = files.read_json(folder / _NAME)
    feed = saved["feed"]  # a warm start's may hold only `drawn`
    batches = [[_group(record) for record in batch] for batch in feed.get("round", [])]
    selection = _selection(feed["selection"]) if "selection" in feed else Selection()
    return Progress(saved["step"], feed["drawn"], batches, feed.get("used", 0), selection), saved["micro_batch"]


def _selection(record: dict[str, Any]) -> Selection:
    waiting = [Screened(group["position"], group["step"], _group(group)) for group in record["waiting"]]
    rests = {key: Rest(*rest) for key, rest in record["rests"].items()}
    return Selection(waiting, rests, record["screened"], record["varied"])


def _group_record(group: Group) -> dict[str, Any]:
    return {"row": group.row, "rollouts": [_record(episode) for episode in group.episodes]}


def _group(record: dict[str, Any]) -> Group:
    return Group(record["row"], [_episode(episode) for episode in record["rollouts"]])


def _record(episode: Episode) -> dict[str, Any]:
    record = {
        "prompt_ids": episode.prompt_ids,
        "ids": episode.completion_ids,
        "advantage": episode.advantage,
        "text": episode.text,
        "cut_off": episode.is_truncated,
        "scores": episode.scores,
        "failures": episode.failures,
        "faults": episode.faults,
        "logged": episode.logged,
        "reward": episode.reward,
        "sampled": episode.sampler_log_probs,
        "old": episode.old_log_probs,
        "reference": episode.reference_log_probs,
    }
    if episode.is_conversation:
        record |= {"messages": episode.messages, "loss_mask": episode.loss_mask}
    if episode.images:
        record["images"] = episode.images
    if episode.interaction:
        interaction: dict[str, Any] = vars(episode.interaction) | {"scores": {}}  # they are among the episode's by now
        record |= {"stop_reason": episode.stop_reason, "interaction": interaction}
    return record


def _episode(record: dict[str, Any]) -> Episode:
    return Episode(
        prompt_ids=record["prompt_ids"],
        completion_ids=record["ids"],
        loss_mask=record.get("loss_mask", [1] * len(record["ids"])),
        sampler_log_probs=record["sampled"],
        messages=record.get("messages", [{"role": "assistant", "content": record["text"]}]),
        stop_reason=record.get("stop_reason", "truncated" if record["cut_off"] else "finished"),
        interaction=Interaction(**record["interaction"]) if "interaction" in record else None,
        images=tuple(record.get("images", ())),
        scores=record["scores"],
        failures=record["failures"],
        faults=tuple(record.get("faults", ())),
        logged=record["logged"],
        reward=record["reward"],
        advantage=record["advantage"],
        old_log_probs=record["old"],
        reference_log_probs=record["reference"],
    )
