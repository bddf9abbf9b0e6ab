"""GRPOTrainer as a box of parts: its loss, optimiser, mixed precision and `report_to`, but not its loop.

It is Unsloth's class on a GPU, and TRL's otherwise.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from kit.backends.policy import Policy
from kit.core.ranks import Ranks
from kit.runs.files import write_text
from kit.support.env_vars import LAUNCHER_VARIABLES, restoring


class Trainer(trl.GRPOTrainer):
    accelerator: Any
    optimizer: Any
    control: Any

    def __init__(self, policy: Policy, args: Any) -> None:
        self.is_sharded = not policy.has_adapter and policy.ranks.world_size > 1  # an adapter's state is small
        weights = [parameter.data for parameter in policy.parameters]
        args._n_gpu = min(args.n_gpu, 1)  # a process trains on one GPU, however many it sees
        beta, args.beta = args.beta, 0.0  # or TRL adds a reference model of its own
        # TRL sets these for vLLM. The next trainer in this process would take itself for one rank of a launch.
        with restoring([*LAUNCHER_VARIABLES, "LOCAL_RANK"]):
            super().__init__(
                model=policy.model,
                processing_class=policy.tokenizer,
                args=args,
                reward_funcs=[_scored_by_the_kit],
                train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"]}),
            )
        self.beta = self.args.beta = beta
        for parameter, data in zip(policy.parameters, weights, strict=True):
            parameter.data = data  # TRL rounds the adapter of a 4-bit model to bfloat16; Unsloth does not
        self.remove_callback(transformers.PrinterCallback)
        # Before its loop, `train` turns on gradient checkpointing and whatever else the arguments ask for.
        self.train()

    def _inner_training_loop(self, *_: Any, **__: Any) -> None:
        """Only what the loop starts with. The model is not wrapped in DDP, whose reduction would need every
        rank to run equally many micro-batches."""
        optimizer = self.create_optimizer()
        if self.is_sharded:
            from kit.backends.learning.sharded import ShardedOptimizer  # PyTorch's is slow to import

            kind, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            # Not through accelerate, whose wrapper serves only float16's scaler. Full tuning never has one.
            self.optimizer = ShardedOptimizer(optimizer.param_groups, kind, **options)
        else:
            self.optimizer = self.accelerator.prepare(optimizer)
        self.state.max_steps = self.args.max_steps
        self._wandb_run = _open_wandb_run(self.args) if self.state.is_world_process_zero else None
        self.control = self.callback_handler.on_train_begin(self.args, self.state, self.control)

    def gather_optimizer(self) -> dict[str, Any] | None:
        """The optimiser's whole state, on rank 0 at least. Every rank calls this."""
        return self.optimizer.gather() if self.is_sharded else self.optimizer.state_dict()

    def restore_optimizer(self, state: dict[str, Any] | None, ranks: Ranks) -> None:
        """Load the optimiser from rank 0's `state`. Every rank calls this."""
        if self.is_sharded:
            self.optimizer.scatter(state)
        else:
            self.optimizer.load_state_dict(ranks.broadcast(state))

    def report(self, step: int, metrics: dict[str, float]) -> None:
        self.state.global_step = step
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, metrics)

    def finish(self) -> None:
        self.control = self.callback_handler.on_train_end(self.args, self.state, self.control)
        if self._wandb_run:
            self._wandb_run.finish(exit_code=int(sys.exception() is not None))
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()

    def take_metrics(self) -> dict[str, float]:
        """The metrics that the last call of the loss logged."""
        logged = {name: values[-1] for name, values in self._metrics["train"].items()}
        self._metrics["train"].clear()
        return logged

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """The losses gather their metrics in every micro-batch, which would hang as soon as one rank had fewer
        micro-batches than another."""
        together = self.accelerator
        self.accelerator = _OneRank(together)
        try:
            yield
        finally:
            self.accelerator = together


class _OneRank:
    """An accelerator whose collectives stay in this process."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            return lambda tensor, *_, **__: tensor
        return getattr(self._accelerator, name)


def _open_wandb_run(args: Any) -> Any:
    """Open the run folder's W&B run, so that a resume continues it. One that the user has opened is left to them."""
    if "wandb" not in args.report_to:
        return None
    wandb = importlib.import_module("wandb")  # optional, and the trainer has refused by now if it is missing
    if wandb.run is not None:
        return None
    file = Path(args.output_dir, "wandb_id.txt")
    known = file.read_text().strip() if file.exists() else ""
    project = os.environ.get("WANDB_PROJECT", "huggingface")  # as transformers has it
    run = wandb.init(project=project, name=args.run_name, id=known or None, resume="allow")
    write_text(file, run.id)
    return run


def _scored_by_the_kit(**_: Any) -> list[float]:
    """GRPOTrainer insists on a reward function, but its own sampling and scoring never run."""
    raise AssertionError("the kit scores episodes in kit.rollouts.collector")
