"""Images as a model's inputs, by its own processor."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kit.rendering import image_files

Files = tuple[str, ...]
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_KEPT = 8  # batches of images; a group's episodes come one after another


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
        """The image inputs that the model takes beside these token ids, given each row's images."""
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
