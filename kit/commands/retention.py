"""Measuring retention on a loaded model: its replies before training, and the comparison with those after."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from kit.commands.loaded_model import LoadedModel
from kit.core.episodes import Episode, Row
from kit.core.protocols import Request, Sample, SamplingParams
from kit.core.ranks import Ranks
from kit.data.retain_rows import LONG_REPLY, SHORT_REPLY
from kit.evaluation.retention import FORGOT, Comparison, remedy, unmeasured
from kit.execution.scheduler import gather, run
from kit.recipe import GRPO
from kit.rollouts.collector import episode_seed
from kit.runs.folder import Record, RunFolder
from kit.support.errors import KitError, one_line
from kit.training.passes import Passes
from kit.training.rate import supervised_rate

if TYPE_CHECKING:
    from kit.backends.policy import Weights

T = TypeVar("T")


class RetentionProbe:
    """Every rank calls each method. None raises: a failure goes to `warn`, and into the record."""

    def __init__(self, model: LoadedModel, rows: Sequence[Row], warn: Callable[[str], None]) -> None:
        self._model, self._rows, self._warn, self._ranks = model, rows, warn, model.policy.ranks
        chat = model.policy.chat
        self._chat = replace(chat, variables={**chat.variables, "enable_thinking": False})
        self._context = model.plan.recipe.grpo.context  # which is all that vLLM and Unsloth were given room for
        self._is_own = "pattern" not in rows[0]
        self._limit = LONG_REPLY if self._is_own else SHORT_REPLY

    def before(self, stored: Sequence[Record] = ()) -> list[Record] | None:
        """The present weights' replies, or those that are `stored` if they are to the same prompts."""
        return self._guarded(lambda: self._before(stored))

    def compare(
        self,
        before: list[Record] | None,
        start: "Weights",
        folder: RunFolder,
        may_go_on: Callable[[], bool] = lambda: True,
    ) -> Record:
        """The record for the present weights. `start` gave `before`; `may_go_on` allows truncated replies more time."""
        if before == []:
            record = unmeasured(
                f"its prompts do not fit in this run's context of {self._context} tokens. Raise grpo.max_prompt_tokens."
            )
        else:
            found = before and self._guarded(lambda: self._compare(before, start, may_go_on))
            record = found or unmeasured("it failed, as a warning says. `kit eval` tries again.")
        if record["verdict"] == FORGOT:
            record["remedy"] = self._remedy(folder)
        return record | {"own_rows": self._is_own}

    def _remedy(self, folder: RunFolder) -> str:
        info, plan = folder.info(), self._model.plan
        if not folder.warm_start_weights.exists():
            rate = max((line.get("learning_rate") or 0 for line in folder.metrics()), default=None)
            return remedy("grpo", rate, bool(info.system_prompt))
        rate = info.recipe.settings().get("warm_start.learning_rate", "auto")
        rate = supervised_rate(plan.recipe.model.lora, plan.shape.hidden) if rate == "auto" else rate
        return remedy("warm_start", rate, bool(info.system_prompt))

    def _before(self, stored: Sequence[Record]) -> list[Record]:
        rows = [row | {"prompt_ids": self._chat.encode(row["prompt"])} for row in self._rows]
        rows = [row for row in rows if len(row["prompt_ids"]) + SHORT_REPLY <= self._context]
        if [row["prompt_ids"] for row in rows] == [reply.get("prompt_ids") for reply in stored]:
            return [reply | row for reply, row in zip(stored, rows, strict=True)]
        return self._answer(rows, self._limit)

    def _compare(self, before: list[Record], start: "Weights", may_go_on: Callable[[], bool]) -> Record:
        after = self._answer(before, self._limit)
        places = Comparison(before, after).needs_more_tokens
        places = [i for i in places if len(after[i]["ids"]) < self._room(after[i], LONG_REPLY)]
        if places and may_go_on():
            for i, reply in zip(places, self._answer([before[i] for i in places], LONG_REPLY), strict=True):
                after[i] = reply
        comparison = Comparison(before, after)
        places = comparison.needs_likelihood
        changes = self._log_ratios([before[i] for i in places], start) if places else []
        return self._ranks.broadcast(comparison.record(dict(zip(places, changes, strict=True))))

    def _room(self, row: Row, limit: int) -> int:
        return min(limit, self._context - len(row["prompt_ids"]))

    def _answer(self, rows: Sequence[Row], limit: int) -> list[Record]:
        """Greedy replies, which draw no random number."""
        sampler, chat = self._model.sampler, self._chat
        requests = [
            Request(row["prompt_ids"], SamplingParams(self._room(row, limit), 0.0), episode_seed(0, number, 0))
            for number, row in enumerate(rows)
        ]

        def sample() -> list[Sample]:
            with sampler.session():
                return run(gather, map(sampler.generate, self._ranks.shard(requests)))

        samples = self._ranks.unshard(self._on_every_rank(sample)) if rows else []
        return [
            row | {"ids": ids, "text": chat.decode(ids, chat.opening_of(row["prompt"])), "cut_off": not is_finished}
            for row, (ids, _, is_finished, _) in zip(rows, samples, strict=True)
        ]

    def _log_ratios(self, replies: Sequence[Record], start: "Weights") -> list[float]:
        """How far training moved the log-probability of each reply's beginning. One learner gives both sides."""
        model, policy = self._model, self._model.policy
        beginnings = [(reply["prompt_ids"], reply["ids"][:SHORT_REPLY]) for reply in replies]
        episodes = [Episode(prompt).with_unfinished_turn(ids, [0.0] * len(ids)) for prompt, ids in beginnings]
        grpo = GRPO(max_prompt_tokens=max(len(prompt) for prompt, _ in beginnings), max_new_tokens=SHORT_REPLY)

        def measure() -> list[float]:
            with model.scratch_learner(grpo) as learner:
                passes = Passes(learner, Ranks(), model.plan.budget.setup.micro_batch, True, lambda _: None)
                now = passes.log_probs(episodes, of_reference=False)
                with policy.using(start):
                    then = passes.log_probs(episodes, of_reference=False)
            return [sum(now[id(episode)]) - sum(then[id(episode)]) for episode in episodes]

        return self._on_every_rank(measure)

    def _on_every_rank(self, work: Callable[[], list[T]]) -> list[T]:
        """Fail on all ranks if any does, or the others would wait for it."""
        done, problem = [], None
        try:
            done = work()
        except Exception as error:
            problem = one_line(error)
        if problem := next(filter(None, self._ranks.all_gather(problem)), None):
            raise KitError(problem)
        return done

    def _guarded(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Exception as error:  # a run is worth more than this look at it
            self._warn(f"Measuring what the model forgot failed. {one_line(error)}")
            return None
