"""A model as the plan's backend has loaded it, ready to sample and to learn."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kit.commands.preflight import chat_format
from kit.core.protocols import Learner, Sampler
from kit.planning.planner import Plan, gpu_for, make_plan
from kit.recipe import GRPO, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.scoring import Scorer
from kit.rollouts import rollout_for
from kit.rollouts.collector import Collector
from kit.runs.folder import RunFolder
from kit.runs.snapshot import with_recorded_bits

if TYPE_CHECKING:
    from kit.backends.policy import Policy, Weights


@dataclass(frozen=True)
class LoadedModel:
    plan: Plan
    policy: "Policy"
    sampler: Sampler
    teacher_policy: "Policy | None" = None
    """A teacher that is on another base."""

    def collector(self, recipe: Recipe) -> Collector:
        scorer = Scorer(recipe.rewards, recipe.grpo.reward_timeout)
        return Collector(rollout_for(recipe, self.policy.chat), self.sampler, scorer, self.policy.ranks)

    def learner(self, grpo: GRPO, reference: "Weights", folder: Path) -> Learner:
        learner = self.plan.backend.learner(self.policy, grpo, self.plan.budget.setup, reference, folder)
        if self.sampler.is_exact:  # its only gap is its batches' rounding, which tools' timing would put in the weights
            learner.corrects_for_sampler = False
        return learner

    @contextlib.contextmanager
    def scratch_learner(self, grpo: GRPO) -> Iterator[Learner]:
        """A learner for log-probabilities alone, which leaves no files."""
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(self.learner(grpo, self.policy.initial, Path(folder))) as learner,
        ):
            yield learner


def load_model(plan: Plan, chat: ChatFormat, like: Path | None = None) -> LoadedModel:
    """Load the plan's model. With `like`, a folder of weights to be loaded, it trains the layers that those did."""
    teacher = _load_teacher(plan, chat)  # first, since vLLM takes its share of the memory that is free
    policy = plan.backend.load(plan.recipe.model, plan.recipe.grpo_with_hints, plan.budget.setup, chat, like)
    return LoadedModel(plan, policy, plan.backend.sampler(policy, plan.budget.setup), teacher)


def _load_teacher(plan: Plan, chat: ChatFormat) -> "Policy | None":
    if not (plan.teacher and (model := plan.teacher.model)):
        return None
    plan.backend.start()
    setup, adapter = dataclasses.replace(plan.budget.setup, offload_embedding=False), plan.teacher.adapter
    policy = plan.backend.without_vllm().load(model, plan.recipe.grpo_with_hints, setup, chat, adapter)
    if adapter:
        policy.load(adapter)
    if plan.teacher.is_parked:
        policy.park()
    return policy


def load_base_of(run: RunFolder, recipe: Recipe) -> LoadedModel:
    """The model that the run started from, with the chat template that it trained with unless another is set."""
    info, gpu = run.info(), gpu_for(recipe)
    recipe = with_recorded_bits(recipe, info.recipe.model)
    if recipe.teacher:  # which may be gone, and has no part in answering
        recipe = recipe.replace(teacher=None, rewards=[*recipe.rewards] or [(lambda completion: None, 0)])
    if gpu is None and recipe.model.sampler == "vllm":
        recipe = recipe.replace({"model.sampler": "auto"})  # a run that asked for vLLM can be read on a CPU
    plan = make_plan(recipe, gpu)
    trained_on = info.loaded_repository
    if trained_on and trained_on.lower() != plan.backend.repository(recipe.model).lower():
        # A GPU trained on Unsloth's mirror, whose layers the adapter fits and the original's may not.
        plan = dataclasses.replace(plan, recipe=recipe.replace({"model.name": trained_on}))
    settings = plan.recipe
    if recipe.model.chat_template in (None, info.recipe.model.chat_template):
        settings = settings.replace({"model.chat_template": info.chat_template})
    chat = chat_format(settings, plan.backend.repository(plan.recipe.model))
    return load_model(plan, dataclasses.replace(chat, now=info.template_time), run.any_weights())
