"""The teacher of on-policy distillation."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kit.recipe.frozen import Part
from kit.recipe.kinds import Location, Positive
from kit.support.errors import UsageError


class Teacher(Part):
    """A model that grades each token of the student's samples: on-policy distillation."""

    model: Location | None = None
    """A finished run, an adapter's folder, or a model with the student's tokenizer. None: the weights that GRPO
    starts from."""
    hint: Annotated[str, Field(min_length=1)] | Callable[[dict[str, Any]], Any] | None = None
    """A column, or a function of a row, whose text the teacher alone reads after the question. With rewards, only
    the samples that failed are then graded."""
    weight: Positive = 1.0
    """Each token's advantage gains this times (log p_teacher - log p_student)."""
    top_k: Annotated[int, Field(ge=0, le=64)] = 0
    """In place of that, fit the student to the teacher's so many likeliest tokens at each place, which takes far
    fewer samples. With LoRA on a GPU, both must be Llama, Mistral, Qwen2 or Qwen3 models."""
    bits: Literal[4, 16, "auto"] = "auto"
    """For a teacher on another base. "auto" takes 16 where they fit beside the student, and otherwise 4."""
    hint_tokens: Annotated[int, Field(ge=1, le=131_072)] | Literal["auto"] = "auto"
    """Room for a hint, beside `grpo.max_prompt_tokens`. A row with a longer one is not graded. "auto": the longest."""

    def __init__(self, model: Any = None, **fields: Any) -> None:
        super().__init__(model=model, **fields)

    @model_validator(mode="after")
    def _knows_more(self) -> Self:
        if self.model is None and self.hint is None:
            raise UsageError("A teacher with no model and no hint is the student itself. Set teacher.model or .hint.")
        return self
