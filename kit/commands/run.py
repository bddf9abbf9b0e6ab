"""A run, as the Python API hands it out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kit.evaluation.results import Evaluation
from kit.recipe import GRPO, Data, Eval, Model, Recipe
from kit.report import charts
from kit.report.page import write_report
from kit.report.transcript import question_in, transcript_of
from kit.runs.folder import RunFolder
from kit.support.arguments import refusing_bools
from kit.support.display import Block, Page, Shown, Table
from kit.support.errors import UsageError


class Run(Shown):
    """A run folder. `kit.train` returns one, and `Run(path)` opens one."""

    def __init__(self, path: str | Path, recipe: Recipe | None = None) -> None:
        """Open a run folder. `recipe` supplies rewards that exist only in this process, as a notebook's do."""
        self.path = Path(path).expanduser()
        self.recipe = recipe

    @property
    def status(self) -> str:
        """The run's status: running, finished, stopped, failed or crashed."""
        return RunFolder.open(self.path).status()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return RunFolder.open(self.path).metrics()

    @property
    def evaluation(self) -> Evaluation | None:
        record = RunFolder.open(self.path).evaluation()
        return Evaluation(record) if record else None

    def plot(self) -> Any:
        """The curves, as a matplotlib Figure."""
        figure = charts.curves(self.metrics)
        figure._repr_svg_ = lambda: charts.as_svg(figure)  # so that a notebook shows it without pyplot
        return figure

    @refusing_bools
    def replies(self, count: int = 5) -> Page:
        """Held-out replies before and after training, side by side."""
        stages = RunFolder.open(self.path).replies_by_stage()
        rows = [[question_in(each[0]), *map(transcript_of, each)] for each in zip(*stages.values(), strict=True)]
        return Page([Table(["prompt", *stages], rows[:count])])

    def report(self, out: str | Path | None = None) -> Path:
        """Write the HTML report, by default into the run folder. It replaces no file but a page of the kit's."""
        return write_report(RunFolder.open(self.path), out)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _blocks(self) -> Sequence[Block]:
        evaluation = self.evaluation
        return [f"{self.path}: {self.status}", *(evaluation._blocks() if evaluation else [])]


RunLike = Run | str | Path


def recorded_recipe(run: RunFolder, trust_remote_code: bool) -> Recipe:
    """The settings in run.json, with no data and no rewards: nothing in the folder is executed."""
    info = run.info()
    record = info.recipe
    if record.model.trust_remote_code and not trust_remote_code:
        raise UsageError(
            f"{record.model.name} was trained with its own Python code. To allow that, add --trust-remote-code."
        )
    model = Model(**record.model.as_json())
    data = {"source": record.data.source or [], "system": info.system_prompt, "map": None}
    return Recipe(
        # Its server may be gone, and a folder must not decide where this machine's key is sent.
        model=model.replace(sampler="transformers") if model.has_server else model,
        data=Data(**record.data.as_json() | data),
        rewards=[(lambda completion: None, 0)],
        grpo=GRPO(**record.grpo.replace(epochs=None, hours=None, steps=record.grpo.steps or 1).as_json()),
        eval=Eval(**record.eval.replace(metric=None).as_json()),  # it names a reward
    )
