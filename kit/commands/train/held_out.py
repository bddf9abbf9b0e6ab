"""Scoring a training run's held-out prompts: after each stage, every `eval.every` steps, and for the verdict."""

from dataclasses import replace

from kit.commands.loaded_model import LoadedModel
from kit.commands.train.recorder import Recorder
from kit.commands.train.time_budget import TimeBudget
from kit.core.episodes import Row
from kit.evaluation.baseline import headline_text
from kit.evaluation.halves import PICKING_SIZE, half_of, picked_on
from kit.evaluation.pairs import Reply, Stages, picking_score
from kit.evaluation.replies import reply_to, side_by_side
from kit.evaluation.results import about_the_rate, about_the_run, evaluation_record
from kit.report.live import View
from kit.rewards.measure import metric_of
from kit.rewards.scoring import mean
from kit.runs import files
from kit.runs.folder import Record, RunFolder
from kit.support.errors import KitError


class HeldOut:
    """Held-out scoring of the policy's present weights. Each method does nothing where no prompts are held out."""

    def __init__(
        self, rows: list[Row], model: LoadedModel, run: RunFolder, view: View, recorder: Recorder, budget: TimeBudget
    ) -> None:
        self._budget = budget
        self._rows, self._model, self._run, self._view, self._recorder = rows, model, run, view, recorder
        self._recipe, self._ranks = model.plan.recipe, model.policy.ranks
        self._stages: dict[str, list[Reply]] = {}

    def score_start(self, stage: str, when: str) -> None:
        """Score a stage that comes before GRPO, unless its replies are on disk."""
        if not self._rows:
            return
        if self._ranks.broadcast(self._run.has_replies(stage, self._rows)):
            self._stages[stage] = self._ranks.broadcast(self._run.replies(stage))
        else:
            self._answer(stage)
        if score := headline_text(self._stages[stage], metric_of(self._recipe)):
            self._view.say(f"{when}, {score}.")

    def score_step(self, step: int) -> Record:
        """A step's held-out metrics, if they are due. Any may come to pick, so they are of the picking half alone."""
        recipe, warn = self._recipe, self._recorder.warn
        may_be_picked = recipe.eval.patience and step == self._budget.steps
        if not (self._rows and recipe.eval.every and (step % recipe.eval.every == 0 or may_be_picked)):
            return {}
        if not (rows := half_of(self._rows, picking=True)):
            warn("eval.every scores half of the held-out prompts, and none is in that half. Raise data.held_out.")
            return {}
        try:
            with self._budget.evaluating(is_half=True):
                replies = reply_to(self._model.collector(recipe), recipe, rows)
        except KitError as error:  # the step is done, and must not be lost to a look at its result
            warn(f"An evaluation during training was skipped. {error}")
            return {}
        stages = self._side_by_side({"before": half_of(self._stages["before"], picking=True), "now": replies}, rows)
        names = {name: None for reply in stages["now"] for name in reply["rewards"]}
        by_reward = {name: mean(reply["rewards"].get(name) for reply in stages["now"]) for name in names}
        weights = {name: weight for name, _, weight in recipe.rewards}
        score = picking_score(stages["before"], stages["now"], metric_of(recipe), weights)
        return {"held_out": score, "held_out_rewards": by_reward, PICKING_SIZE: len(rows)}

    def score_result(self) -> None:
        """Score the final weights, and write eval.json."""
        if not self._rows:
            return
        self._answer("after")
        stages = self._side_by_side(self._stages, self._rows)
        for stage, replies in stages.items():
            files.write_lines(self._run.replies_file(stage), replies)
        record = evaluation_record(stages, self._recipe, picked_on(self._run))
        files.write_json(self._run.eval_file, record | about_the_run(self._run.info()) | about_the_rate(self._run))

    def _answer(self, stage: str) -> None:
        self._view.phase(f"Scoring {len(self._rows)} held-out prompts ({stage.replace('_', ' ')})")
        with self._budget.evaluating(is_first=stage == "before") as on_episode:
            collector = replace(self._model.collector(self._recipe), on_episode=on_episode)
            self._stages[stage] = replies = reply_to(collector, self._recipe, self._rows)
        for reply in replies:
            self._recorder.log_failures(reply["failures"], reply["prompt"], reply["text"])
        files.write_lines(self._run.replies_file(stage), replies)

    def _side_by_side(self, stages: Stages, rows: list[Row]) -> Stages:
        """Score with the judges that compare, on rank 0 alone, since a judge may cost money."""
        judged = side_by_side(stages, self._recipe, rows) if self._ranks.rank == 0 else None
        return self._ranks.broadcast(judged) or stages
