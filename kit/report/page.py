"""report.html: one file that works offline, for a run in any state."""

import base64
import functools
import hashlib
import html
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from kit.evaluation.results import Evaluation
from kit.evaluation.retention import Retention
from kit.report import charts, time_spent
from kit.report.transcript import ending_of, lines_of, question_in
from kit.rewards.scoring import mean
from kit.runs import files, outputs
from kit.runs.folder import Record, RunFolder
from kit.runs.images import thumbnails_of
from kit.support.display import number
from kit.support.strict_json import to_json
from kit.support.text import printable, shorten

_HERE = Path(__file__).parent
_ROLLOUT_BYTES = 6_000_000
_REPLY_BYTES = 2_000_000
_LONGEST_TEXT = 6000  # characters
_MOST_EVENTS = 50


def write_report(run: RunFolder, out: str | Path | None = None) -> Path:
    is_own = not out or outputs.located(out).resolve() == run.path.resolve() / run.report_file.name
    path = outputs.page_file(out, "--out") if out and not is_own else run.report_file
    info, metrics, record = run.info(), run.metrics(), run.evaluation()
    groups, rollout_count, stride = _sampled_groups(run)
    stages = run.replies_by_stage()
    script = (_HERE / "browser.js").read_text(encoding="utf-8")
    failures = [*run.events("reward_failure"), *run.events("environment_failure")]
    evaluation = Evaluation(record) if record else None
    page = _template().render(
        name=run.path.resolve().name,
        info=info,
        status=run.status(),
        steps_done=run.last_step(),
        verdict=evaluation and evaluation.verdict,
        sentences=evaluation and evaluation._about_the_task(),
        retention=Retention(retention) if (retention := run.retention()) else None,
        table=evaluation and evaluation._table(),
        warnings=run.events("warning")[:_MOST_EVENTS],
        failures=failures[:_MOST_EVENTS],
        failure_count=len(failures),
        curves=charts.as_svg(charts.curves(metrics)) if metrics else None,
        caveat=time_spent.caveat([info]),
        work=time_spent.summarise(metrics, info),
        stages=list(stages),
        replies=list(_side_by_side(run, list(stages.values()))),
        reply_count=len(next(iter(stages.values()), [])),
        groups=f"[{','.join(groups)}]",
        shown_count=sum(len(json.loads(group)["rollouts"]) for group in groups),
        rollout_count=rollout_count,
        stride=stride,
        forked=mean(line.get("forked") for line in metrics),
        player="agent" if info.recipe.agent else "environment",
        longest_text=_LONGEST_TEXT,
        settings=list(info.recipe.settings().items()),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    files.write_text(path if is_own else path.resolve(), page)
    return path


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_HERE), autoescape=True, trim_blocks=True)
    templates.filters |= {"number": number, "text": _text, "lines": _lines, "ending": ending_of}
    return templates.get_template("report.html.j2")


def _text(value: Any) -> str:
    return printable(shorten("" if value is None else str(value), _LONGEST_TEXT))


def _lines(record: Record) -> list[tuple[str, str, str]]:
    return [(line.kind, _text(line.label), _text(line.text)) for line in lines_of(record)]


def _sampled_groups(run: RunFolder) -> tuple[list[str], int, int]:
    """Whole groups as JSON, evenly spread and within the budget; how many rollouts exist; the stride."""
    kept: list[str] = []
    size = count = 0
    stride = 1
    by_group = itertools.groupby(files.read_lines(run.rollouts_file), lambda line: (line["step"], line.get("group")))
    for index, (_, lines) in enumerate(by_group):
        rollouts = list(lines)
        count += len(rollouts)
        if index % stride == 0:
            kept.append(_group_json(run, rollouts))
            size += len(kept[-1].encode())
        while size > _ROLLOUT_BYTES and len(kept) > 1:
            kept, stride = kept[::2], stride * 2
            size = sum(len(group.encode()) for group in kept)
    return kept, count, stride


def _group_json(run: RunFolder, rollouts: list[Record]) -> str:
    first = rollouts[0]
    group = {
        "step": first["step"],
        "group": first.get("group", 0),
        "prompt": _text(question_in(first)),
        "images": thumbnails_of(run.path, first),
        "answer": _text(first.get("answer")),
        "rollouts": [
            {
                "text": _text(line["text"]),
                **{key: line.get(key) for key in ("reward", "rewards", "advantage")},
                "ending": ending_of(line),
                "lines": _lines(line),
            }
            for line in rollouts
        ],
    }
    return to_json(group).replace("<", "\\u003c")  # nothing in it can close its <script>


def _side_by_side(run: RunFolder, stages: Sequence[list[Record]]) -> Iterator[tuple[Any, ...]]:
    size = 0
    for replies in zip(*stages, strict=False):
        question = question_in(replies[0])
        texts = [question, replies[0].get("answer"), *(reply["text"] for reply in replies)]
        texts += [text for reply in replies for _, _, text in _lines(reply)]
        images = thumbnails_of(run.path, replies[0])
        size += sum(map(len, images)) + 100 * len(texts) + sum(len(html.escape(_text(text)).encode()) for text in texts)
        if size > _REPLY_BYTES:
            return
        yield question, images, replies[0].get("answer"), replies
