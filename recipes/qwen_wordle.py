"""Teach Qwen3-1.7B to play Wordle: six turns to find a word of five letters."""

import re
from collections import Counter

from kit import GRPO, Data, Eval, Lora, Model, Recipe

WORDS = """
about actor adult agree alarm apple beach begin black blood board brain bread bring brown build candy chair chest
child clean clock cloud coast count cream crown dance dream dress drink earth empty field final flame floor fresh
front fruit ghost glass grape grass green group happy heart heavy horse hotel house juice knife large laugh learn
lemon light lunch magic metal money month mouse mouth music night noise north nurse ocean onion paint paper party
peace phone piano pilot place plant plate point queen quick quiet radio river round salad share sheep shirt short
sleep small smile snake sound south space spoon sport stone storm sugar sweet table teach tiger tooth tower train
truck uncle under voice watch water whale wheel white woman world write young zebra
""".split()
RULES = (
    "Find my word of five letters in six guesses. End each turn with one guess, as in <guess>crane</guess>. "
    "I mark each letter G if it is in the right place, Y if it belongs in another, and X if it does not."
)


def marks(guess: str, word: str) -> str:
    spare = Counter(wanted for given, wanted in zip(guess, word, strict=True) if given != wanted)
    found = ""
    for given, wanted in zip(guess, word, strict=True):
        if given == wanted:
            found += "G"
        else:
            found += "Y" if spare[given] > 0 else "X"
            spare[given] -= 1
    return found


class Wordle:
    def reset(self, word: str) -> str:
        self.word, self.results = word, []
        return RULES

    def step(self, reply: str) -> str | None:
        guesses = re.findall(r"<guess>\s*([a-z]{5})\s*</guess>", reply.lower())
        if not guesses:
            return "That holds no guess of five letters in <guess> tags, and has cost you a turn."
        self.results.append(marks(guesses[-1], self.word))
        if guesses[-1] == self.word:
            return None
        return " ".join(f"{letter}:{mark}" for letter, mark in zip(guesses[-1], self.results[-1], strict=True))


def solved(environment: Wordle) -> float:
    return float("GGGGG" in environment.results)


def closeness(environment: Wordle) -> float:
    """The best guess's letters. It tells lost games apart, which at first are nearly all of them."""
    return max(((result.count("G") + result.count("Y") / 2) / 5 for result in environment.results), default=0.0)


recipe = Recipe(
    model=Model("Qwen/Qwen3-1.7B", bits=4, lora=Lora(rank=32)),
    data=Data([{"word": word} for word in WORDS], held_out=32),
    environment=Wordle,
    rewards=[solved, closeness],
    grpo=GRPO(
        steps=300,
        group_size=8,
        prompts_per_step=4,
        max_prompt_tokens=128,
        max_new_tokens=1024,
        max_turns=6,
        chat_template_kwargs={"enable_thinking": False},
    ),
    eval=Eval(metric="solved"),
)
