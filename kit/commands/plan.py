"""`kit plan`: whether a recipe fits a device."""

from dataclasses import replace

from kit.commands import plan_measure
from kit.commands.preflight import chat_format_or_guess
from kit.data.hint_survey import survey
from kit.data.splits import Prompts
from kit.planning.planner import Plan, gpu_for, make_plan, require_a_prompt_each
from kit.recipe.loading import RecipeLike, load_recipe
from kit.support.arguments import refusing_bools
from kit.support.errors import UsageError
from kit.support.gpu import GPU, named_gpu

_MOST_GPUS = 4096


@refusing_bools
def plan(
    recipe: RecipeLike,
    *,
    gpu: str | None = None,
    vram: float | None = None,
    measure: bool = False,
    gpus: int | None = None,
) -> Plan:
    """Whether a recipe fits this machine, a GPU by name, or so many GiB. It needs only config.json, and
    with `grpo.epochs` or a hint the data.

    `measure` also runs one worst-case step here, with random weights and at most that much memory.
    With `gpus`, the figures are for each of that many, with a training process on each.
    """
    recipe = load_recipe(recipe)
    if vram is not None and (gpu or not 0 < vram < 10_000):
        raise UsageError("Give either --gpu with a GPU's name, or --vram with its memory in GiB, such as 24.")
    if gpus is not None and not (isinstance(gpus, int) and 1 <= gpus <= _MOST_GPUS):
        raise UsageError(f"--gpus is how many GPUs train, from 1 to {_MOST_GPUS:,}; got {gpus!r}.")
    if measure and gpus not in (None, 1):
        raise UsageError("--measure runs one process, so it cannot answer for several. Leave out it or --gpus.")
    require_a_prompt_each(recipe, gpus or 1)
    wanted = named_gpu(gpu) if gpu else GPU("a GPU", vram) if vram else None
    planned = make_plan(recipe, wanted or gpu_for(recipe), gpus)
    has_hints = recipe.teacher and recipe.teacher.hint and recipe.teacher.hint_tokens == "auto"
    if recipe.grpo.epochs or has_hints:  # the hours depend on how much data there is, and the memory on the hints
        prompts = Prompts(recipe, chat := chat_format_or_guess(recipe)[0])
        if hints := survey(recipe, chat, prompts):
            planned = planned.settling({"teacher.hint_tokens": hints.room})
        planned = planned.for_data(prompts.training_size)
    return replace(planned, measured=plan_measure.measure(planned.recipe, wanted)) if measure else planned
