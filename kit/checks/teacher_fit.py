"""Whether a teacher can read the student's tokens. It takes only configs and tokenizers."""

from kit.backends.loading.unsloth_tables import SHARE_PROMPTS
from kit.planning.planner import Plan
from kit.rendering.chat_format import ChatFormat
from kit.support.errors import UsageError
from kit.support.hub import model_json
from kit.support.text import quoted

NO_TOP_K = (
    "teacher.top_k needs the GPU update that shares prompts: Llama, Mistral, Qwen2 or Qwen3 models, with no sliding "
    "window and no entropy term. Set teacher.top_k=0."
)
_SAME_FAMILY = "Choose a teacher of the student's own family, or a finished run of the student."


def require_fit(plan: Plan, chat: ChatFormat, has_images: bool) -> None:
    teacher, recipe = plan.teacher, plan.recipe
    assert teacher and recipe.teacher
    grpo, positions = recipe.grpo_with_hints, teacher.shape.positions
    needed = max(grpo.max_prompt_tokens, grpo.max_new_tokens) if chat.is_encoder_decoder else grpo.context
    if positions and needed > positions and (teacher.model or recipe.teacher.hint):
        what = "teacher.hint_tokens, " * bool(recipe.teacher.hint)
        raise UsageError(
            f"The teacher would read up to {needed:,} tokens, and its context is {positions:,}. Lower {what}"
            "grpo.max_prompt_tokens or grpo.max_new_tokens."
        )
    shares = all(set(shape.model_types) <= SHARE_PROMPTS for shape in (plan.shape, teacher.shape))
    if recipe.teacher.top_k and plan.backend.is_unsloth_gpu and not shares:
        raise UsageError(NO_TOP_K)
    if not (model := teacher.model):
        return
    repository = plan.backend.repository(model)
    theirs = ChatFormat.load(repository, model.revision, template="")
    if theirs.is_encoder_decoder != chat.is_encoder_decoder:
        raise UsageError(f"Only one of the student and {model.name} is an encoder-decoder model. {_SAME_FAMILY}")
    if token := _first_difference(chat, theirs):
        raise UsageError(
            f"The teacher {model.name} has another tokenizer than the student: they differ on {quoted(token, 40)}. "
            f"{_SAME_FAMILY}"
        )
    sides = [(repository, model.revision), (plan.backend.repository(recipe.model), recipe.model.revision)]
    if has_images and _image_settings(*sides[0]) != _image_settings(*sides[1]):
        raise UsageError(f"The teacher {model.name} does not read images as the student does. {_SAME_FAMILY}")


def _first_difference(student: ChatFormat, teacher: ChatFormat) -> str | None:
    """A token of the student's that the teacher numbers otherwise. A special one that is never written may differ."""
    assert student.backend and teacher.backend
    theirs = teacher.backend.get_vocab()
    unused = {i for i, token in student.added_tokens.items() if token.special and token.content not in student.template}
    ours = ((i, token) for token, i in student.backend.get_vocab().items() if i not in unused or i in student.stop_ids)
    return min(((i, token) for i, token in ours if theirs.get(token) != i), default=(0, None))[1]


def _image_settings(name: str, revision: str | None) -> list[object]:
    config = model_json(name, "config.json", revision)
    files = [model_json(name, f"{prefix}processor_config.json", revision) for prefix in ("", "pre")]
    return [config.get("model_type"), bool(config.get("vision_config")), *files]
