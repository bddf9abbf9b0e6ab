"""The two tasks of `make bench-defaults` that are not shipped recipes: a game, and long replies."""

import random
import re

from kit import GRPO, Data, Model, Recipe

SMALL = Model("HuggingFaceTB/SmolLM2-135M-Instruct", bits=16)
COLOURS = "red blue green black white gold pink grey".split()
ROOMS = [
    "The {bad} door hides a wolf, and the {good} door is safe.",
    "The {good} door is safe, and the {bad} door hides a wolf.",
    "A wolf waits at the {bad} door, not the {good} door.",
    "Take the {good} door or the {bad} door. The {bad} one is a trap.",
]
THINGS = "rain tea maps owls glass salt bridges bread clocks wool ships chess moss trains paper bees".split()
ANGLES = ["the history of", "the uses of", "the science of", "the future of", "the charm of", "the dangers of"]


class Doors:
    """Three rooms, each with a safe door. The first colour of a reply is the door taken, and a wrong one ends it."""

    def reset(self, seed: int) -> str:
        self.pick, self.passed = random.Random(seed), 0
        return self._next_room()

    def step(self, reply: str) -> str | None:
        if re.findall("|".join(COLOURS), reply.lower())[:1] != [self.good]:
            return None
        self.passed += 1
        return self._next_room() if self.passed < 3 else None

    def get_reward(self) -> float:
        return self.passed / 3

    def _next_room(self) -> str:
        self.good, bad = self.pick.sample(COLOURS, 2)
        return f"{self.pick.choice(ROOMS).format(good=self.good, bad=bad)} Which door?"


def to_the_reader(completion: str, completion_ids: list[int]) -> float:
    """The share of sentences that address the reader, in a reply of over 100 tokens that does not repeat itself."""
    sentences = re.split(r"(?<=[.!?])\s+", completion.lower())
    words = re.findall(r"\w+", completion.lower())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    addressed = sum(bool(re.search(r"\byour?\b", each)) for each in sentences) / max(len(sentences), 4)
    return addressed * len(set(triples)) / max(len(triples), 1) * min(len(completion_ids) / 110, 1)


game = Recipe(
    model=SMALL,
    data=Data([{"prompt": ""}], system="Name one door.", held_out=64),
    environment=Doors,
    grpo=GRPO(steps=20, prompts_per_step=2, max_prompt_tokens=64, max_new_tokens=100, stop=("door", ".", "\n")),
)
essays = Recipe(
    model=SMALL,
    data=Data([f"Tell me about {angle} {thing}." for thing in THINGS for angle in ANGLES], system="", held_out=16),
    rewards=[to_the_reader],
    grpo=GRPO(steps=16, prompts_per_step=1, max_prompt_tokens=64, max_new_tokens=120),
)
