"""`python -m benchmarks.decoding`: vLLM's decode iterations for a step and an evaluation of phi4-aha on a T4.

The engine, its scheduler and its KV cache's bookkeeping are the real ones, held to the cache that the plan gives
Phi-4. No count depends on which tokens come, so the model's forward pass is left out.
"""

import os
import random
import tempfile
from concurrent.futures import Future
from typing import Any

import kit
from tests.support import tiny
from tests.support.rehearsal import vllm_on_cpu

UNSLOTHS = (8, 2048)  # its max_num_seqs and max_num_batched_tokens, for a KV cache of under 2 GiB
HELD_OUT = 128
BLOCK = 32


def engine(model: str, limits: tuple[int, int | None], kv_tokens: int, context: int) -> Any:
    import vllm
    from vllm.v1.outputs import ModelRunnerOutput

    llm = vllm.LLM(
        model,
        dtype="float32",
        max_model_len=context,
        max_num_seqs=limits[0],
        max_num_batched_tokens=limits[1],
        num_gpu_blocks_override=kv_tokens // BLOCK,
        enable_prefix_caching=True,
        async_scheduling=False,
    )
    core = llm.llm_engine.engine_core.engine_core

    def without_the_model(scheduled: Any, **_: Any) -> Future[Any]:
        names = list(scheduled.num_scheduled_tokens)
        requests = [core.scheduler.requests[name] for name in names]
        tokens = [[random.randrange(5, 99)] if r.num_computed_tokens >= r.num_tokens else [] for r in requests]
        done: Future[Any] = Future()
        done.set_result(ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, tokens))
        return done

    core.model_executor.execute_model = without_the_model
    return llm


def iterations(llm: Any, sequences: list[tuple[list[int], int]]) -> int:
    from vllm import SamplingParams

    assert llm.reset_prefix_cache()
    for number, (prompt, length) in enumerate(sequences):
        settings = SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False)
        llm.llm_engine.add_request(str(number), {"prompt_token_ids": prompt}, settings)
    count = 0
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        count += 1
    return count


def call(grpo: kit.GRPO, prompts: int, copies: int, shortest: int, seed: int) -> list[tuple[list[int], int]]:
    """Prompts of any length up to the limit, and replies from `shortest` to theirs."""
    pick = random.Random(seed)
    texts = [pick.choices(range(5, 99), k=pick.randint(32, grpo.max_prompt_tokens)) for _ in range(prompts)]
    return [(text, pick.randint(shortest, grpo.max_new_tokens)) for text in texts for _ in range(copies)]


def main() -> None:
    plan = kit.plan("phi4-aha", gpu="t4")
    grpo, budget = plan.recipe.grpo, plan.budget
    kits = (budget.setup.max_sequences, budget.setup.max_batched_tokens)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    vllm_on_cpu.install()
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.decoder(f"{scratch}/model", max_position_embeddings=grpo.context + 1)
        engines = [engine(model, limits, budget.kv_tokens, grpo.context + 1) for limits in (UNSLOTHS, kits)]
    print(f"A cache of {budget.kv_tokens:,} tokens. Sequences and tokens at once: {UNSLOTHS}, and the plan's {kits}.")
    for shortest in (grpo.max_new_tokens, grpo.max_new_tokens // 4):
        steps = [call(grpo, grpo.prompts_per_step, grpo.group_size, shortest, seed) for seed in range(8)]
        for name, calls in (("a step", steps), ("an evaluation", [call(grpo, HELD_OUT, 1, shortest, 0)])):
            theirs, ours = (sum(iterations(llm, each) for each in calls) / len(calls) for llm in engines)
            print(
                f"{name}, replies of {shortest} tokens or more: {ours:.0f} against {theirs:.0f}, or {ours / theirs:.2f}"
            )


if __name__ == "__main__":
    main()
