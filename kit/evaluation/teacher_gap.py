"""The teacher's score beside the student's, on the same prompts. The gap predicts the gain (arXiv 2605.30070)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kit.core.episodes import Row
from kit.evaluation.pairs import Reply, headline_of, pair_headline
from kit.evaluation.replies import side_by_side
from kit.evaluation.results import gain_of, gain_text, is_fair, label_of
from kit.recipe import Recipe
from kit.rewards.measure import metric_of
from kit.rewards.scoring import mean
from kit.support.display import number

PROMPTS = 64
UNSCORED = "The teacher could not be measured: the rewards failed or abstained on too many replies."


@dataclass(frozen=True)
class TeacherGap:
    measure: str
    n: int
    student: float
    teacher: float
    gain: float
    gain_low: float
    gain_high: float

    @classmethod
    def of(cls, ours: list[Reply], theirs: list[Reply], recipe: Recipe, rows: Sequence[Row]) -> "TeacherGap | None":
        """None where too many replies have no score."""
        stages, metric = side_by_side({"before": ours, "after": theirs}, recipe, rows), metric_of(recipe)
        paired = pair_headline(stages, metric, {name: weight for name, _, weight in recipe.rewards})
        if not is_fair(paired):
            return None
        student, teacher = (mean(paired.scores[stage]) or 0.0 for stage in stages)
        return cls(metric or label_of(headline_of(ours[0])), paired.size, student, teacher, **gain_of(paired))

    @property
    def verdict(self) -> str:
        return "better" if self.gain_low > 0 else "worse" if self.gain_high < 0 else "no better"

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}

    def figures(self, who: str) -> str:
        return (
            f"on {self.n} training prompts, {self.measure} is {number(self.teacher)} for {who} and "
            f"{number(self.student)} for the student, a gap of {gain_text(asdict(self))}"
        )

    def text(self, recipe: Recipe) -> str:
        assert recipe.teacher
        who, other = (
            ("the teacher", "a stronger teacher") if recipe.teacher.model else ("the hinted model", "another hint")
        )
        figures, fix = self.figures(who), f"Choose {other}, or train without: --set teacher=none."
        if self.verdict == "better":
            return f"There is something to learn from {who}: {figures}."
        if self.verdict == "worse":
            return f"There is nothing to learn from {who}, and it would do harm: {figures}. {fix}"
        if self.gain <= 0:
            return f"There is nothing to learn from {who}, as far as these prompts show: {figures}. {fix}"
        return f"There may be nothing to learn from {who}: {figures}. {fix}"
