"""Preflight: all that can be known about a recipe before its weights are loaded."""

import functools
import hashlib
import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from kit.backends.loading.unsloth_tables import mirror
from kit.backends.served import NO_IMAGES
from kit.checks.findings import Finding
from kit.checks.model_free import model_free
from kit.checks.teacher_fit import require_fit
from kit.commands import run_prompts
from kit.core.episodes import Episode, Row
from kit.data.examples import worked_examples
from kit.data.hint_survey import survey
from kit.data.proof import Proof, Prover, prove
from kit.data.retain_rows import retain_rows
from kit.data.seen_prompts import SeenPrompts
from kit.data.splits import Prompts
from kit.data.tasks import Reset, Resetter, state_of
from kit.planning.planner import Plan, fitting
from kit.recipe import Model, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.jinja import BadTemplate, template_text
from kit.rendering.stop_strings import require_few_and_short
from kit.rendering.tool_format import ToolFormat
from kit.rendering.vision import WORKER, Vision
from kit.rewards.base import Batch, Failure
from kit.rewards.builtin.grades import NO_GRADE
from kit.rewards.calling import built_ins, require_columns
from kit.rewards.marks import has_answers
from kit.rewards.measure import metric_of
from kit.rollouts.multi_turn import MultiTurn
from kit.runs.records import RunRecord
from kit.runs.teacher_source import TeacherSource
from kit.support.errors import KitError, UsageError
from kit.support.hub import model_file, model_json

_ONE_IMAGE = "Unsloth's vLLM takes one image a prompt, and a row has more"


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    chat: ChatFormat
    prompts: Prompts
    examples: Prompts | None
    adapter: Path | None
    """The folder of the adapter to start from."""
    hints_digest: str = ""
    retain: list[Row] = field(default_factory=list)
    """The rows that forgetting is measured on."""

    @property
    def recipe(self) -> Recipe:
        """The recipe as it will train. Nothing changes it from here on."""
        return self.plan.recipe

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the prompts, the warm start's examples and the hints."""
        fingerprints = [prompts.fingerprint for prompts in (self.prompts, self.examples) if prompts]
        return hashlib.sha256((" ".join(fingerprints) + self.hints_digest).encode()).hexdigest()[:16]

    def findings(self) -> list[Finding]:
        return model_free(self.recipe, self.prompts, self.chat, self.plan.shape.positions)


def prepare(plan: Plan, resumed: RunRecord | None = None, trained: SeenPrompts | None = None) -> Prepared:
    """Load the chat template, read and split the data, and settle the settings that depend on it.

    A run that is `resumed` keeps the date that its template printed, and its way of holding episodes out.
    `trained` holds the prompts that the starting weights know, where those come from another run.
    """
    recipe = plan.recipe
    require_few_and_short(recipe.grpo.stop)
    chat = chat_format(recipe, plan.backend.repository(recipe.model))
    chat = replace(chat, now=resumed.template_time if resumed else datetime.now())
    if recipe.is_multi_turn:
        ToolFormat(chat).require_second_turn()
    prompts = proved_prompts(recipe, chat, resumed, trained)
    if hints := survey(recipe, chat, prompts):
        prompts.warnings += hints.warnings
        plan = plan.settling({"teacher.hint_tokens": hints.room})
    if prompts.most_images > 1 and plan.sampler == "vllm" and recipe.model.sampler == "auto":
        plan = replace(plan.settling({"model.sampler": "transformers"}), why_not_vllm=_ONE_IMAGE)
    plan = plan.for_data(prompts.training_size)
    settled = plan.recipe
    if plan.teacher:
        require_fit(plan, chat, bool(prompts.most_images))
        fitting(plan)
        if plan.teacher.model:
            settled = settled.replace({"teacher.bits": plan.teacher.model.bits})
    if prompts.context:  # recorded, so that the model is prompted alike later
        settled = settled.replace({"data.context": prompts.context})
    require_columns(recipe, prompts.columns)
    require_answers_for_pass_at(recipe, prompts.held_out)
    examples = None
    if recipe.fixed_warm_start:
        examples = worked_examples(recipe, chat, prompts.held_out, prompts.held_out_tasks)
    if recipe.model.processor_options and not chat.vision:
        raise UsageError(f"model.processor_options is for a vision model, and {recipe.model.name} is none. Unset it.")
    WORKER.close()  # it has counted the images' tokens, and holds torch
    if recipe.model.has_server and prompts.most_images:
        raise UsageError(NO_IMAGES)
    if prompts.most_images > 1 and plan.sampler == "vllm":
        raise UsageError(f"{_ONE_IMAGE}. Set model.sampler=auto.")
    adapter, digest = _starting_adapter(recipe.model), hints.digest if hints else ""
    retain, warnings = retain_rows(recipe, chat)
    prompts.warnings += warnings
    return Prepared(replace(plan, recipe=settled), chat, prompts, examples, adapter, digest, retain)


def proved_prompts(
    recipe: Recipe, chat: ChatFormat, resumed: RunRecord | None = None, trained: SeenPrompts | None = None
) -> Prompts:
    """The recipe's rows, less those that fail the rewards' proof. A run that is `resumed` drops what it dropped."""
    prover: Prover = (lambda *_: Proof(resumed.data.unproved)) if resumed else functools.partial(prove, recipe, chat)
    was_same_game = bool(resumed and resumed.data.same_game)
    reset = resetter(recipe, chat)
    metric_of(recipe)  # which refuses weightless rewards of which none is the verdict's
    if recipe.teacher and recipe.teacher.model and (run := TeacherSource.of(recipe.teacher.model, recipe.model).run):
        # What a teacher learnt by heart could reach the student, so the verdict must not rest on it.
        trained = SeenPrompts([*(trained.signatures if trained else ()), *run_prompts.recorded_signatures(run)])
    prompts = Prompts(recipe, chat, seen=trained, reset=reset, was_same_game=was_same_game, prove=prover)
    if recipe.agent:
        require_agent_columns(recipe, prompts.first(1))
    return prompts


def require_agent_columns(recipe: Recipe, rows: list[Row]) -> None:
    """Refuse an agent's parameter that nothing fills, before any model loads."""
    if recipe.agent:
        from kit.rollouts.agent import agent_arguments  # the web framework takes a while to import

        for row in rows:
            agent_arguments(recipe.agent, row, "", "")


def resetter(recipe: Recipe, chat: ChatFormat) -> Resetter | None:
    """The function by which `Prompts` sees the task that a row opens on."""
    return None if recipe.environment is None else functools.partial(MultiTurn(recipe, chat).at_start, look=_reset_of)


def _reset_of(episode: Episode) -> Reset | None:
    if episode.has_failed and not episode.observation:
        return None
    return Reset(episode.observation, state_of(episode.instance.environment))


def require_answers_for_pass_at(recipe: Recipe, rows: list[Row]) -> None:
    if recipe.eval.pass_at and not (metric_of(recipe) or has_answers(recipe, rows)):
        raise UsageError("eval.pass_at needs answers that are right or wrong. Name a reward in eval.metric.")


def chat_format(recipe: Recipe, repository: str) -> ChatFormat:
    options = recipe.grpo.passed_through.get("chat_template_kwargs")
    model, template, vision = recipe.model, template_text(recipe.model.chat_template), None
    if model_json(repository, "config.json", model.revision).get("vision_config"):
        vision = Vision(repository, model.revision, model.trust_remote_code, model.processor_options or {})
        if template is None and not model_file(repository, "chat_template.jinja", model.revision):
            # The processor's own. The tokenizer's may know nothing of images.
            template = model_json(repository, "chat_template.json", model.revision).get("chat_template")
    chat = ChatFormat.load(repository, model.revision, options, template)
    return _usable(replace(chat, vision=vision), model)


def chat_format_or_guess(recipe: Recipe) -> tuple[ChatFormat, list[str]]:
    """The model's chat format, or a stand-in: data and rewards are worth a look even when it cannot be reached."""
    model, problems = recipe.model, []
    # Unsloth's mirror needs no token where the original is gated.
    mirrored = mirror(model.name, 4 if model.bits == 4 else 16) if model.lora else model.name
    for repository in dict.fromkeys([model.name, mirrored]):
        try:
            return chat_format(recipe, repository), []
        except BadTemplate:
            raise
        except KitError as error:
            problems.append(error)
    template = template_text(model.chat_template)
    chat = ChatFormat.without_tokenizer(recipe.grpo.passed_through.get("chat_template_kwargs"), template)
    plain = ", and the chat template is a plain one" if template is None else ""
    return _usable(chat, model), [f"Token lengths are estimates{plain}. {problems[0]}"]


def _usable(chat: ChatFormat, model: Model) -> ChatFormat:
    if model.chat_template is None:
        chat.require_usable(f"The chat template of {model.name}", "Give another in model.chat_template.")
    else:
        chat.require_usable("model.chat_template", "Fix it, or unset it to use the model's own.")
    return chat


def start_judges(recipe: Recipe) -> None:
    """Ask each judge once: a wrong name or key then shows at once, and vLLM sizes itself around a local one."""
    for reward in built_ins(recipe.rewards.functions):
        if reward.is_judge:
            replies = ["4", "5"] if reward.options.get("compare") else ["4"]
            score = reward.score(Batch(["What is 2 + 2?"] * len(replies), replies))[0]
            if isinstance(score, Failure) and not score.reason.startswith(NO_GRADE):
                raise KitError(f"The reward {reward.__name__} does not work: {score.reason}")


def _starting_adapter(model: Model) -> Path | None:
    if not (model.adapter and model.lora):
        return None
    config_file, weights = (
        model_file(model.adapter, f"adapter_{name}") for name in ("config.json", "model.safetensors")
    )
    if not (config_file and weights):
        raise UsageError(f"{model.adapter} holds no PEFT adapter in safetensors. For a run, give RUN/adapter.")
    config = json.loads(config_file.read_bytes())
    if special := [key for key in ("use_rslora", "use_dora", "alpha_pattern", "modules_to_save") if config.get(key)]:
        raise UsageError(f"The adapter {model.adapter} uses {special[0]}. Merge it, and train on the merged model.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if (rank, alpha) != (model.lora.rank, model.lora.alpha or model.lora.rank):
        raise UsageError(
            f"The adapter {model.adapter} differs from model.lora. To match it, add: "
            f"--set model.lora.rank={rank} --set model.lora.alpha={alpha}"
        )
    return weights.parent
