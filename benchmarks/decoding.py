"""vLLM's decode iterations for each trained completion, in this checkout and under another commit's plan.

The engine, its scheduler and its KV cache's bookkeeping are the real ones, held to the cache and the limits that
each side's plan gives the real model. No count depends on which tokens come, so the forward pass is left out, and
a reply ends at random. Lengths are log-normal, with the spread of GSM8K's published model solutions and a median of
a third of the limit. They are independent within a group, which leaves carrying over the least to gain.
"""

import json
import math
import os
import random
import statistics
import string
import subprocess
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import kit
from kit.commands.preflight import prepare
from kit.core.ranks import Ranks
from kit.planning.planner import plan_to_run
from kit.rewards.scoring import Scorer
from kit.rollouts.collector import Collector
from kit.rollouts.single_turn import SingleTurn
from kit.training.objective import Objective
from kit.training.progress import Progress
from kit.training.uniform import Uniform
from tests.support import tiny
from tests.support.rehearsal import vllm_on_cpu

SPREAD = 0.43  # the standard deviation of a length's logarithm
_BLOCK, _STOP = 32, 2
_LIMITS = """
import json, sys, kit
budget = kit.plan(sys.argv[1], gpu=sys.argv[2]).budget
print(json.dumps([budget.kv_tokens, budget.setup.max_sequences, budget.setup.max_batched_tokens]))
"""


class Work(NamedTuple):
    """For each trained completion."""

    iterations: float
    tokens: float
    """Through the network, with the prompts and whatever is read again."""
    length: float
    age: float = 0.0


class Engine:
    def __init__(self, model: str, grpo: kit.GRPO, checkout: Path, recipe: str, gpu: str) -> None:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        vllm_on_cpu.install()
        import vllm

        command = [sys.executable, "-c", _LIMITS, str(checkout / "recipes" / f"{recipe.replace('-', '_')}.py"), gpu]
        planned = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)})
        kv_tokens, sequences, batched_tokens = json.loads(planned.splitlines()[-1])
        self.llm = vllm.LLM(
            model,
            dtype="float32",
            max_model_len=grpo.context + 1,
            max_num_seqs=sequences,
            max_num_batched_tokens=batched_tokens,
            num_gpu_blocks_override=kv_tokens // _BLOCK,
            enable_prefix_caching=True,
            async_scheduling=False,
        )
        self.iterations = self.tokens = 0
        self._core, self._limit = self.llm.llm_engine.engine_core.engine_core, grpo.max_new_tokens
        self._core.model_executor.execute_model, self._pick = self._without_the_model, random.Random(0)
        lengths = statistics.NormalDist(math.log(self._limit / 3), SPREAD)
        longer = [1.0, *(1 - lengths.cdf(math.log(n)) for n in range(1, self._limit + 1))]
        self._ends_at = [1 - longer[n + 1] / longer[n] for n in range(self._limit)]

    def _without_the_model(self, scheduled: Any, **_: Any) -> Future[Any]:
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        names = list(scheduled.num_scheduled_tokens)
        self.iterations, self.tokens = self.iterations + bool(names), self.tokens + scheduled.total_num_scheduled_tokens
        tokens = [self._next(self._core.scheduler.requests[name]) for name in names]
        ids = np.array([each or [0] for each in tokens], dtype=int).reshape(-1, 1)
        log_probs = LogprobsLists(ids, np.full(ids.shape, -1.0), np.ones(len(ids), dtype=int))
        done: Future[Any] = Future()
        done.set_result(ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, tokens, log_probs))
        return done

    def _next(self, request: Any) -> list[int]:
        if request.num_computed_tokens < request.num_tokens:
            return []
        written = self._limit - request.max_tokens + request.num_output_tokens
        return [_STOP if self._pick.random() < self._ends_at[written] else self._pick.randrange(5, 99)]


def compare(name: str, gpu: str, other: Path, scratch: Path, steps: int) -> tuple[Work, Work]:
    """The work of the checkout at `other`, whose step waits for its last reply, and of this one."""
    plan = kit.plan(name, gpu=gpu)
    grpo, pick = plan.recipe.grpo, random.Random(0)
    model = tiny.decoder(str(scratch / name), max_position_embeddings=grpo.context + 1)
    lengths = [pick.randint(32, grpo.max_prompt_tokens - 32) for _ in range(steps * grpo.prompts_per_step)]
    data = kit.Data(["".join(pick.choices(string.ascii_letters, k=n)) for n in lengths], system="", held_out=0)
    prepared = prepare(plan_to_run(kit.Recipe(model=kit.Model(model), data=data, rewards=[_zero], grpo=grpo)))
    theirs = _waiting(Engine(model, grpo, other, name, gpu), prepared, steps)
    ours = Engine(model, grpo, Path(__file__).parents[1], name, gpu)
    return theirs, _carrying(ours, prepared, steps, plan.budget.setup.steps_per_sample)


def _zero(completions: list[Any]) -> list[float]:
    return [0.0] * len(completions)


def _waiting(engine: Engine, prepared: Any, steps: int) -> Work:
    from vllm import SamplingParams

    grpo, rows, lengths = prepared.recipe.grpo, prepared.prompts.stream(), []
    params = SamplingParams(n=grpo.group_size, max_tokens=grpo.max_new_tokens, stop_token_ids=[_STOP], detokenize=False)
    for _ in range(steps):
        assert engine.llm.reset_prefix_cache()
        prompts = [prepared.chat.encode(next(rows)["prompt"]) for _ in range(grpo.prompts_per_step)]
        groups = engine.llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        lengths += [len(reply.token_ids) for group in groups for reply in group.outputs]
    return Work(engine.iterations / len(lengths), engine.tokens / len(lengths), statistics.fmean(lengths))


def _carrying(engine: Engine, prepared: Any, steps: int, depth: int) -> Work:
    """The kit's own selector, collector and sampler."""
    from kit.backends.sampling.vllm_engine import VllmSampler

    def load_lora(*_: Any, **__: Any) -> None:
        assert engine.llm.reset_prefix_cache()  # as new weights do

    policy: Any = SimpleNamespace(
        model=SimpleNamespace(vllm_engine=engine.llm, load_lora=load_lora),
        chat=prepared.chat,
        stop_ids={_STOP},
        banned_ids=[],
        ranks=SimpleNamespace(device=SimpleNamespace(type="cpu")),
        memory=SimpleNamespace(note=lambda: None),
    )
    recipe, size, progress, trained = prepared.recipe, prepared.recipe.grpo.prompts_per_step, Progress(), []
    collector = Collector(SingleTurn(prepared.chat), VllmSampler(policy), Scorer(recipe.rewards, 60), Ranks())
    selector = Uniform(prepared.prompts, collector, Objective(recipe.grpo), depth, progress)
    while progress.step < steps:
        if not progress.batches:
            batch, progress = selector.next_round(min(depth, steps - progress.step) * size, progress)
            progress = replace(progress, batches=[batch.groups[i:][:size] for i in range(0, len(batch.groups), size)])
        trained += [episode for group in progress.batch for episode in group.episodes]
        progress = progress.advanced(1)
    assert not progress.carried
    tokens, count = sum(episode.length for episode in trained), len(trained)
    age = sum(sum(episode.ages) for episode in trained) / tokens
    return Work(engine.iterations / count, engine.tokens / count, tokens / count, age)
