"""`make gpu-check`: each way of training on this GPU, tried for a few steps."""

import contextlib
import itertools
import random
import shutil
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kit.backends.plain_script import plain_trainer
from kit.commands.gpu_check_report import Findings, GpuCheck, block_of
from kit.commands.loaded_model import LoadedModel, load_model
from kit.commands.preflight import prepare
from kit.commands.train.command import train
from kit.core.episodes import Episode, Row, episodes_of
from kit.core.protocols import Learner, SamplingParams
from kit.execution.worker import Worker
from kit.planning import toy_model
from kit.planning.doctor import Doctor, Item, doctor
from kit.planning.planner import plan_to_run
from kit.recipe import GRPO, Data, Lora, Model, Recipe
from kit.runs.folder import RunFolder
from kit.support.errors import KitError
from kit.support.gpu import find_gpu
from kit.support.log import noise_to

T = TypeVar("T")
_WAYS = list(itertools.product(("vllm", "transformers"), (4, 16)))
# From a context of 512, Unsloth checkpoints gradients in its own way, as large models need.
_TOY_WIDTH, _PROMPT_TOKENS, _NEW_TOKENS = 512, 640, 8
_STEPS, _USES = 4, 2  # each batch feeds two steps. The last batch's are timed, when the kernels are compiled
_ALLOWED_ERROR = 0.1  # of the gradient's norm, for 16-bit rounding
_ADAPTER_NOISE = 0.05
_ALLOWED_GAP = 0.25  # between the sampler and the learner, as a share of what the adapter changes
_SMALL_UPDATES = [2**-power for power in range(4, 12)]  # in rounding steps of a weight; a merge loses up to a half
_ALLOWED_MISS = 1 / 3  # of how far the small update moves the learner
_TRIAL_SECONDS = 3600


def gpu_check(model: str | None = None) -> GpuCheck:
    """Try each way of training, on a small model that is built here unless one is named."""
    machine, gpu = list(doctor(imports=False).items), None
    with contextlib.suppress(KitError):  # the doctor has told it
        gpu = find_gpu()
    ways: dict[str, Findings] = {}
    if not Doctor(machine).is_healthy:
        machine.append(Item("GPU check", "error", "did not run, because of the errors above"))
    elif gpu is None:
        machine.append(Item("GPU check", "error", "did not run, because there is no NVIDIA GPU"))
    else:
        ways = _try_each_way(model)
    items = [replace(item, name=f"{name}: {item.name}") for name, way in ways.items() for item in way.items]
    return GpuCheck([*machine, *items], block_of(gpu, model is None, machine, ways))


def _try_each_way(model: str | None) -> dict[str, Findings]:
    folder, ways = Path(tempfile.mkdtemp(prefix="gpu-check-")), {}
    model = model or str(toy_model.build(folder / "model", _TOY_WIDTH))
    for sampler, bits in _WAYS:
        name, out = f"{sampler}, {bits} bits", folder / f"{sampler}-{bits}"
        print(f"Trying {name}...", file=sys.stderr)
        try:
            found = _in_a_worker(trial, model, sampler, bits, out)
        except KitError as error:
            found = Findings([Item("training", "error", str(error), f"please report this, with {out / 'train.log'}")])
        if found.step_seconds and bits == 4:  # as in Unsloth's notebooks
            print("And the plain script...", file=sys.stderr)
            try:
                found.plain_step_seconds = _in_a_worker(plain_step_seconds, model, sampler, bits, out)
            except KitError as error:
                found.items.append(Item("plain script", "warning", str(error)))
        ways[name] = found
    if all(Doctor(way.items).is_healthy for way in ways.values()):
        shutil.rmtree(folder)
    return ways


def _in_a_worker(function: Callable[..., T], *arguments: Any) -> T:
    """A process for each call, since vLLM never gives its memory back."""
    with contextlib.closing(Worker("Its process")) as worker:
        return worker.call_within(_TRIAL_SECONDS, function, *arguments)


def plain_step_seconds(model: str, sampler: str, bits: int, out: Path) -> float:
    """A step's time under Unsloth and GRPOTrainer alone, over the same steps as the kit's."""
    prepared = prepare(plan_to_run(_recipe(model, sampler, bits)))
    plan, rows, ends = prepared.plan, prepared.prompts.stream(), []

    def note(*_: Any) -> None:
        ends.append(time.perf_counter())

    with noise_to(out / "plain.log"):
        setup, template = plan.budget.setup, prepared.chat.template
        trainer = plain_trainer(plan.backend, plan.recipe, setup, template, rows, str(out / "plain"), note)
        with contextlib.chdir(out):  # Unsloth writes its adapter folder for vLLM in the current one
            trainer.train()
    return statistics.fmean([end - start for start, end in itertools.pairwise(ends)][-_USES:])


def trial(model: str, sampler: str, bits: int, out: Path) -> Findings:
    recipe = _recipe(model, sampler, bits)
    try:
        plan_to_run(recipe)
    except KitError as error:  # this GPU cannot run this model so, and the plan knew
        return Findings([Item("not tried", "warning", str(error))])

    started = time.monotonic()
    metrics = train(recipe, out, check=False).metrics
    peaks, report_it = RunFolder(out).info().memory, f"please report this, with {out / 'train.log'}"
    updates = sum(bool(line["grad_norm"]) for line in metrics)
    speed = max(line["tokens_per_second"] or 0 for line in metrics)
    trained = (
        f"{updates} of {len(metrics)} steps had a finite gradient; {time.monotonic() - started:.0f} s, "
        f"up to {speed:.0f} tokens/s"
    )
    assert peaks and peaks.measured_peak_gib is not None  # the run has finished
    measured, estimated = peaks.measured_peak_gib, peaks.estimated_peak_gib
    memory = f"{measured:.1f} GiB, against an estimate of {estimated:.1f}"
    with noise_to(out / "train.log"):
        agreement, gap, gradient_error = _agreement(recipe, out)
    items = [
        Item("training", "ok", trained) if updates else Item("training", "error", trained, report_it),
        Item("peak memory", "ok" if measured <= 1.1 * estimated else "warning", memory),
        *(
            Item(name, "ok", found) if holds else Item(name, "error", found, report_it)
            for name, holds, found in agreement
        ),
    ]
    seconds = statistics.fmean(line["seconds"] for line in metrics[-_USES:])
    return Findings(items, gradient_error, gap, estimated, measured, seconds)


def _recipe(model: str, sampler: str, bits: int) -> Recipe:
    pick = random.Random(0)
    # Random letters and digits take many tokens in any tokenizer, and a prompt that takes too many is shortened.
    prompts = ["".join(pick.choices(string.ascii_letters + string.digits, k=4 * _PROMPT_TOKENS)) for _ in range(16)]

    def low_ids(completion: str, completion_ids: Sequence[int]) -> float:
        return -statistics.fmean(completion_ids)

    return Recipe(
        model=Model(model, bits=bits, sampler=sampler, lora=Lora(rank=16)),
        data=Data(prompts, held_out=0, shorten=True),
        rewards=[low_ids],
        grpo=GRPO(
            steps=_STEPS,
            group_size=2,
            prompts_per_step=4,
            max_prompt_tokens=_PROMPT_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            num_iterations=_USES,
            beta=0.01,
        ),
    )


def _agreement(recipe: Recipe, out: Path) -> tuple[list[tuple[str, bool, str]], float, float]:
    """Compare the learner with the sampler, and with the plain formula.

    Returns each comparison's name, whether it holds and what was found; the sampler's gap; and the gradient's error.
    The adapters are made here, so that nothing depends on what a few steps can learn.
    """
    from kit.backends.gradient_check import gradient_error

    prepared = prepare(plan_to_run(recipe))
    model, rows = load_model(prepared.plan, prepared.chat), prepared.prompts.first(4)
    learner = model.learner(recipe.grpo.replace(beta=0), model.policy.initial, out)

    def sample() -> list[Episode]:
        return episodes_of(model.collector(recipe).collect(rows, 2, SamplingParams.of(recipe.grpo), 0).groups)

    def computed(episodes: list[Episode], of_reference: bool) -> list[list[float]]:
        return learner.log_probs([[episode] for episode in episodes], of_reference)

    plain = sample()
    gaps = {"without an adapter": _mean_gap([episode.sampler_log_probs for episode in plain], computed(plain, True))}
    with model.policy.using(model.policy.initial):
        by_sampler, by_learner = _moved_by_a_small_update(recipe, model, learner, rows)
    model.policy.perturb(_ADAPTER_NOISE)
    adapted = sample()
    with_adapter = computed(adapted, of_reference=False)
    gaps["with an adapter"] = _mean_gap([episode.sampler_log_probs for episode in adapted], with_adapter)
    effect = _mean_gap(with_adapter, computed(adapted, of_reference=True))
    learner.corrects_for_sampler = False
    learner.start_checkpointing()  # a small model trains without
    signed = [episode.with_advantage((-1.0) ** place) for place, episode in enumerate(adapted[:4])]  # two groups
    error = gradient_error(signed, model.policy, learner, model.plan.budget.setup.precision)

    apart = "the sampler's log-probabilities are {:.4f} from the learner's; an adapter moves them {:.4f}"
    moved = f"it moves a token's log-probability by {by_sampler:.4f} in the sampler and {by_learner:.4f} in the learner"
    comparisons = [
        *((name, gap < _ALLOWED_GAP * effect, apart.format(gap, effect)) for name, gap in gaps.items()),
        ("with a small update", abs(by_sampler - by_learner) < _ALLOWED_MISS * by_learner, moved),
        ("gradient", error < _ALLOWED_ERROR, f"it is {error:.2%} from the plain formula's"),
    ]
    return comparisons, gaps["with an adapter"], error


def _moved_by_a_small_update(
    recipe: Recipe, model: LoadedModel, learner: Learner, rows: Sequence[Row]
) -> tuple[float, float]:
    """How far the likeliest first token's log-probability rises in the sampler, and in the learner."""
    from kit.backends.learning.small_update import push_towards

    def greedy(row: Row) -> Episode:
        (episode,) = episodes_of(model.collector(recipe).collect([row], 1, SamplingParams(1, temperature=0), 0).groups)
        return episode.with_advantage(1.0)

    def computed(episode: Episode) -> float:
        return learner.log_probs([[episode]], of_reference=False)[0][0]

    row, before = min(((row, greedy(row)) for row in rows), key=lambda pair: pair[1].sampler_log_probs)
    start = computed(before)
    for size in _SMALL_UPDATES:
        push_towards([before], model.policy, learner, model.plan.budget.setup.precision, size)
        if computed(before) < start / 2:  # near certainty, a part of the update would do as much as the whole
            break
    after = greedy(row)
    return after.sampler_log_probs[0] - before.sampler_log_probs[0], computed(after) - start


def _mean_gap(ours: list[list[float]], theirs: list[list[float]]) -> float:
    pairs = zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True)
    return statistics.fmean(abs(one - other) for one, other in pairs)
