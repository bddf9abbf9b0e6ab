"""A checkpoint's progress.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kit.core.episodes import Group
from kit.runs import files
from kit.runs.episode_records import episode_from, record_of
from kit.runs.migrate import migrated_episode
from kit.support.strict_json import to_json
from kit.training.progress import Progress, Rest, Selection, Started
from kit.training.rate import Sensitivity

_NAME = "progress.json"


def write(folder: Path, progress: Progress, micro_batch: int) -> None:
    batches = [[_group_record(group) for group in batch] for batch in progress.batches]
    feed = {"drawn": progress.drawn, "used": progress.used, "round": batches}
    if (selection := progress.selection) != Selection():
        feed["selection"] = vars(selection) | {"waiting": _started_records(selection.waiting)}
    if progress.carried:
        feed["carried"] = _started_records(progress.carried)
    saved = {"step": progress.step, "micro_batch": micro_batch, "feed": feed, "sensitivity": vars(progress.sensitivity)}
    files.write_text(folder / _NAME, to_json(saved))


def read(folder: Path) -> tuple[Progress, int]:
    """The progress, and the micro-batch that the run had come down to."""
    saved = files.read_json(folder / _NAME)
    feed = saved["feed"]  # a warm start's may hold only `drawn`
    batches = [[_group(record) for record in batch] for batch in feed.get("round", [])]
    selection = _selection(feed["selection"]) if "selection" in feed else Selection()
    sensitivity = Sensitivity(**saved.get("sensitivity", {}))
    carried = _started(feed.get("carried", []))
    progress = Progress(saved["step"], feed["drawn"], batches, feed.get("used", 0), selection, sensitivity, carried)
    return progress, saved["micro_batch"]


def _selection(record: dict[str, Any]) -> Selection:
    rests = {key: Rest(*rest) for key, rest in record["rests"].items()}
    return Selection(_started(record["waiting"]), rests, record["screened"], record["varied"])


def _started_records(held: Sequence[Started]) -> list[dict[str, Any]]:
    return [{"position": position, "step": step, **_group_record(group)} for position, step, group in held]


def _started(records: list[dict[str, Any]]) -> list[Started]:
    return [Started(record["position"], record["step"], _group(record)) for record in records]


def _group_record(group: Group) -> dict[str, Any]:
    return {"row": group.row, "rollouts": [record_of(episode, whole=True) for episode in group.episodes]}


def _group(record: dict[str, Any]) -> Group:
    return Group(record["row"], [episode_from(migrated_episode(each)) for each in record["rollouts"]])
