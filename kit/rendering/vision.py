"""A vision model's image processor: its options, and how many tokens an image takes before the model is loaded."""

import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from kit.execution.worker import Worker
from kit.rendering import image_files
from kit.support.errors import Dropped, UsageError, did_you_mean

WORKER = Worker("The image processor's worker")


@dataclass(frozen=True)
class Vision:
    repository: str
    revision: str | None = None
    trust_remote_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """`model.processor_options`."""
    encode: Callable[[str, Sequence[str]], list[int]] | None = None
    """The loaded model's processor, from a rendered prompt and its images' names."""

    def extra_tokens(self, name: str, prompt: str) -> int:
        """An image's tokens beyond the template's own mark for it. `prompt` is any rendered one with one image."""
        source = json.dumps([self.repository, self.revision, self.trust_remote_code, self.options])
        count = _extra_tokens(source, prompt, image_files.size_of(name))
        if isinstance(count, str):
            raise Dropped(f"the model's processor refuses its image ({count})")
        return count


@functools.cache
def _extra_tokens(source: str, prompt: str, size: tuple[int, int]) -> int | str:
    return WORKER.call(_count_in_worker, source, prompt, size)


def configured(processor: Any, options: Mapping[str, Any]) -> Any:
    """A copy of the processor that has `model.processor_options` as its own settings."""
    if not options:
        return processor
    images = processor.image_processor
    known = images.valid_kwargs.__annotations__
    for name in options.keys() - known.keys():
        raise UsageError(f"model.processor_options has {name!r}, which this model's lacks. {did_you_mean(name, known)}")
    processor = copy.copy(processor)
    processor.image_processor = type(images).from_dict(images.to_dict() | dict(options))
    return processor


def _count_in_worker(source: str, prompt: str, size: tuple[int, int]) -> int | str:
    """The extra tokens of an image of this size, or why it cannot be taken."""
    processor = _processor(source)
    try:
        (ids,) = processor(text=[prompt], images=[[Image.new("RGB", size)]], add_special_tokens=False)["input_ids"]
    except ValueError as error:
        return str(error).partition(", got")[0][:100]
    return len(ids) - len(processor.tokenizer(prompt, add_special_tokens=False)["input_ids"])


@functools.cache
def _processor(source: str) -> Any:
    import transformers

    name, revision, trusts, options = json.loads(source)
    processor = transformers.AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=trusts)
    if not hasattr(processor, "image_processor"):
        raise UsageError(f"{name} was saved without its image processor. Copy its base model's processor files to it.")
    return configured(processor, options)
