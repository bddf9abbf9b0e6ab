"""Images as a model's inputs, by its own processor. A worker also counts their tokens here, before loading."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from kit.rendering import image_files
from kit.support.errors import UsageError, did_you_mean

Files = tuple[str, ...]
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_KEPT = 8  # batches of images; a group's episodes come one after another


def configured(processor: Any, options: Mapping[str, Any]) -> Any:
    """A copy that has `model.processor_options` as its own settings."""
    if not options:
        return processor
    images = processor.image_processor
    known = images.valid_kwargs.__annotations__
    for name in options.keys() - known.keys():
        raise UsageError(f"model.processor_options has {name!r}, which this model's lacks. {did_you_mean(name, known)}")
    processor = copy.copy(processor)
    processor.image_processor = type(images).from_dict(images.to_dict() | dict(options))
    return processor


def extra_tokens(source: str, prompt: str, size: tuple[int, int]) -> int | str:
    """Or why an image of this size cannot be taken."""
    processor = _processor(source)
    try:
        (ids,) = processor(text=[prompt], images=[[Image.new("RGB", size)]], add_special_tokens=False)["input_ids"]
    except ValueError as error:
        return str(error).partition(", got")[0][:100]
    return len(ids) - len(processor.tokenizer(prompt, add_special_tokens=False)["input_ids"])


@functools.cache
def _processor(source: str) -> Any:
    name, revision, trusts, options = json.loads(source)
    processor = transformers.AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=trusts)
    if not hasattr(processor, "image_processor"):
        raise UsageError(f"{name} was saved without its image processor. Copy its base model's processor files to it.")
    return configured(processor, options)


class ImageInputs:
    def __init__(self, processor: Any, core: Any, prompt_with: Any) -> None:
        """`prompt_with` renders a prompt that has so many images."""
        self._processor, self._core, self._prompt_with = processor, core, prompt_with
        self._pixels = functools.lru_cache(_KEPT)(self._processed)
        self._features: dict[tuple[Files, ...], Any] = {}

    def encode(self, text: str, files: Sequence[str]) -> list[int]:
        images = [list(map(image_files.load, files))]
        return list(map(int, self._processor(text=[text], images=images, add_special_tokens=False)["input_ids"][0]))

    def of(self, files: Sequence[Files], ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the model takes beside these token ids, given each row's images."""
        if not any(files):
            return {}
        is_image = (ids == self._core.config.image_token_id).long()
        pixels = self._pixels(tuple(files))
        return {name: is_image if name in _TOKEN_TYPES else value.to(ids.device) for name, value in pixels.items()}

    @contextlib.contextmanager
    def encoded_once(self, files: Sequence[Files]) -> Iterator[None]:
        """Around a forward pass on these images. The tower is frozen, so what it made of them before still holds."""
        model, key = self._core.base_model, tuple(files)
        if not any(files):
            yield
            return
        encode = model.get_image_features

        def remembered(*arguments: Any, **options: Any) -> Any:
            if key not in self._features:
                with torch.no_grad():
                    self._features[key] = encode(*arguments, **options)
                if len(self._features) > _KEPT:
                    del self._features[next(iter(self._features))]
            return self._features[key]

        model.get_image_features = remembered
        try:
            yield
        finally:
            del model.get_image_features

    def _processed(self, files: tuple[Files, ...]) -> dict[str, torch.Tensor]:
        texts = [self._prompt_with(len(own)) for own in files]
        images = [list(map(image_files.load, own)) for own in files]
        made = self._processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        return {name: value for name, value in made.items() if name not in ("input_ids", "attention_mask")}
