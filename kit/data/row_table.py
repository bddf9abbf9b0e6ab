"""The rows that have been read, each at a place, with the keys that tell their prompts apart."""

import hashlib
import json
from collections.abc import Collection

from kit.core.episodes import Observation, Row, images_in
from kit.data.keys import Key
from kit.data.mapping.prompts import system_prompt
from kit.data.seen_prompts import RecipePromptFormat, SeenPrompts
from kit.data.store import RowStore
from kit.recipe import Recipe
from kit.rewards.answers.grading import DECIMAL_SIGN


class RowTable:
    def __init__(self, recipe: Recipe, seen: SeenPrompts | None) -> None:
        self.keys: list[Key] = []
        self.ranks: list[bytes] = []
        """The order in which rows are held out."""
        self.columns: set[str] = set()
        self.most_images = 0
        self.digest = hashlib.sha256()
        self.adds_seeds = False
        self.seen = seen
        self._store, self._has_environment = RowStore(), recipe.environment is not None
        self._system, self._prompt_format = system_prompt(recipe), RecipePromptFormat.of(recipe)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, place: int) -> Row:
        return self._store[place]

    def add(self, row: Row) -> Key:
        self._store.append(row)
        self.columns.update(row)
        self.most_images = max(self.most_images, len(images_in(row["prompt"])))
        known = {name: value for name, value in row.items() if name != DECIMAL_SIGN}  # so that older runs resume
        self.digest.update(json.dumps(known, default=lambda value: type(value).__name__).encode())
        self.keys.append(self.key(row))
        self.ranks.append(self.key(row, is_literal=True).question)
        return self.keys[-1]

    def remove(self, places: Collection[int]) -> None:
        """Take rows out, so that later ones move up. The digest still holds them."""
        kept = [i for i in range(len(self)) if i not in places]
        self._store.keep_only(kept)
        self.keys, self.ranks = [self.keys[i] for i in kept], [self.ranks[i] for i in kept]

    def key(self, row: Row, is_literal: bool = False) -> Key:
        if self.adds_seeds:
            row = {name: value for name, value in row.items() if name != "seed"}
        return Key.of(row, self._system, self._has_environment, is_literal)

    def task_of(self, row: Row) -> Key:
        """The key of a row's prompt, whatever its columns."""
        return Key.of(row, self._system)

    def seeded(self, row: Row, seed: int) -> Row:
        return row | {"seed": seed} if self.adds_seeds else row

    def is_new(self, row: Row, observation: Observation | None = None) -> bool:
        """Whether the starting weights were never trained on a row."""
        return not (self.seen and self.seen.include(row, self._prompt_format, observation))
