"""`python -m benchmarks.prefill MODEL`: the tokens that vLLM computes before it samples, in episodes of five turns.

A ratio of 1 means that each prompt and each tool's text was computed once, and no history again. It counts tokens,
so a pretend GPU gives the figure that a real one with the same block size would.
"""

import argparse
import contextlib
import random
from typing import Any

from kit import GRPO, Data, Model, Recipe
from kit.commands.loaded_model import load_model
from kit.commands.preflight import prepare
from kit.core.episodes import episodes_of
from kit.core.protocols import SamplingParams
from kit.planning.planner import plan_to_run

TURNS = 5
WORDS = "north south east west river bridge tower forest cave harbour market garden".split()


class Wandering:
    """Whatever the model says, it gets another place's description."""

    def __init__(self, words: int) -> None:
        self._words = words

    def reset(self, seed: int) -> str:
        self._seed = seed
        return f"Say where to go next, in a few words. {self.step('') * 2}"

    def step(self, reply: str) -> str:
        self._seed = f"{self._seed} {reply}"  # type: ignore[assignment]
        return f"You see: {' '.join(random.Random(self._seed).choices(WORDS, k=self._words))}."

    def get_reward(self) -> float:
        return 0.0


def recipe_for(model: Model, words: int) -> Recipe:
    grpo = GRPO(max_turns=TURNS, group_size=4, max_prompt_tokens=1024, max_new_tokens=2048, stop=(".", "\n"))
    return Recipe(model=model, data=Data([{"prompt": ""}], held_out=0), environment=lambda: Wandering(words), grpo=grpo)


def measure(recipe: Recipe) -> dict[str, float]:
    prepared = prepare(plan_to_run(recipe))
    loaded = load_model(prepared.plan, prepared.chat)
    engine, counts = loaded.policy.model.vllm_engine, {"prefilled": 0, "sleeps": 0}
    step, sleep = engine.llm_engine.step, engine.sleep

    def counting() -> Any:
        outputs = step()
        counts["prefilled"] += sum(len(output.prompt_token_ids) - output.num_cached_tokens for output in outputs)
        return outputs

    def sleeping(level: int) -> None:
        counts["sleeps"] += 1
        sleep(level=level)

    with contextlib.ExitStack() as patched:
        engine.llm_engine.step, engine.sleep = counting, sleeping
        patched.callback(delattr, engine.llm_engine, "step")
        patched.callback(vars(engine).update, sleep=sleep)
        rows, grpo = prepared.prompts.first(2), recipe.grpo
        groups = loaded.collector(recipe).collect(rows, grpo.group_size, SamplingParams.of(grpo), 0).groups
    episodes = episodes_of(groups)
    given = sum(episode.loss_mask.count(0) for episode in episodes)
    distinct = given + sum(len(group.episodes[0].prompt_ids) for group in groups)
    return counts | {
        "distinct": distinct,
        "ratio": counts["prefilled"] / distinct,
        "turns": sum(episode.turns for episode in episodes) / len(episodes),
        "tokens_per_result": given / sum(episode.turns - 1 for episode in episodes),
        "block_size": engine.llm_engine.vllm_config.cache_config.block_size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--bits", type=int, default=16)
    parser.add_argument("--words", type=int, nargs="+", default=[80], help="in each of the game's turns")
    parser.add_argument("--pretend", choices=["t4", "4090"], help="a GPU to rehearse on")
    options = parser.parse_args()
    if options.pretend:
        from tests.support import rehearsal

        rehearsal.install(options.pretend)
    for words in options.words:
        result = measure(recipe_for(Model(options.model, bits=options.bits, sampler="vllm"), words))
        print(", ".join(f"{name} {value:g}" for name, value in result.items()))


if __name__ == "__main__":
    main()
