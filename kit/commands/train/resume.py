"""Whether a recipe may resume a run: its settings, data and rewards must be those that the run began with."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kit.commands.preflight import Prepared
from kit.commands.train import early_stopping
from kit.core.episodes import Row
from kit.data.mapping.prompts import observed
from kit.planning.doctor import installed
from kit.recipe import Recipe
from kit.recipe.bundle import Member
from kit.recipe.environment import OwnReward
from kit.rewards.base import Batch
from kit.rewards.calling import built_ins, needs_environments
from kit.rewards.definition import Reach
from kit.rewards.drift import Drift, Stored, drift_of
from kit.rewards.scoring import Scored
from kit.runs import files
from kit.runs.folder import STAGES, Record, RunFolder
from kit.runs.records import RecipeRecord, RunRecord
from kit.runs.snapshot import EDITED, changes_since
from kit.support.errors import UsageError
from kit.support.strict_json import to_json

_STEPS, _GROUPS = 4, 4  # of the rollouts: so many steps, and so many groups of each


class RewardChanges(NamedTuple):
    changes: list[str]
    """Each forbids resuming."""
    is_proven: bool
    """Whether the run's held-out scores are known to be what this recipe would give."""


def require_resumable(run: RunFolder, prepared: Prepared, recorded: RecipeRecord, command: Sequence[str]) -> bool:
    """Refuse a recipe that differs from the run's. Returns `RewardChanges.is_proven`."""
    old = run.info()
    changes = setting_changes(old, recorded, prepared.fingerprint)
    grpo, least = prepared.recipe.grpo, run.last_step() if old.recipe.grpo.hours else old.recipe.grpo.steps or 0
    if not grpo.hours and grpo.steps < least:
        changes.append(f"grpo.steps: {least} -> {grpo.steps} (it may only go up)")
    _refuse(run, changes or _other_split(run, prepared), command)
    if old.status == "finished" and run.checkpoints.latest() is None:
        if not run.has_final_weights:
            raise UsageError(f"{run.path} has lost its weights, and has no whole checkpoint. Restore them from a copy.")
        if old.recipe.grpo.steps != 0 and not _ends_alike(old, prepared.recipe):  # its hours may have held no step
            raise UsageError(
                f"{run.path} has no whole checkpoint to go on from. Start a new run from its weights, with --from."
            )
    rewards = reward_changes(run, prepared.recipe, recorded, prepared)
    _refuse(run, rewards.changes, command)
    return rewards.is_proven


def is_complete(run: RunFolder, prepared: Prepared) -> bool:
    """Whether the run has finished all that the recipe asks, and none of its results is lost."""
    if not ((info := run.info()).status == "finished" and _ends_alike(info, prepared.recipe)):
        return False
    stages = [stage for stage in STAGES if stage != "warm_start" or run.warm_start.exists()]
    has_replies = all(run.has_replies(stage, prepared.prompts.held_out) for stage in stages)
    try:
        return run.has_final_weights and has_replies and bool(run.held_out()) == bool(run.evaluation())
    except UsageError:  # one of those files is damaged
        return False


def how_to_go_further(run: RunFolder, recipe: Recipe) -> str:
    metrics, grpo = run.metrics(), run.info().recipe.grpo
    length = f"grpo.hours above {grpo.hours:g}" if grpo.hours else "grpo.epochs" if grpo.epochs else "grpo.steps"
    limits = [length] if len(metrics) == grpo.steps else []
    if early_stopping.has_stalled(early_stopping.held_out_scores(metrics), recipe.eval.patience):
        limits.append("eval.patience")
    if not limits and recipe.grpo.select == "learnable":
        return "This run is already complete: no prompt was left to learn from. For harder data, use --from."
    return f"This run is already complete. To go further, raise {' and '.join(limits) or length}."


def setting_changes(old: RunRecord, recorded: RecipeRecord, fingerprint: str) -> list[str]:
    """The settings and data that differ from a run's, and may not."""
    changes = changes_since(old.recipe, recorded)
    if old.data_fingerprint != fingerprint:
        changes.append(
            "the data's prompts, golds, hints or order, or the environment's held-out tasks: "
            f"fingerprint {old.data_fingerprint} -> {fingerprint}"
        )
    return changes


def _ends_alike(old: RunRecord, recipe: Recipe) -> bool:
    then, now = old.recipe.grpo, recipe.grpo
    is_no_longer = now.hours <= (then.hours or 0) if now.hours else now.steps == then.steps
    return is_no_longer and old.recipe.eval.patience == recipe.eval.patience


def _other_split(run: RunFolder, prepared: Prepared) -> list[str]:
    """The differences in the split: of the same rows, others may now be held out, or be too like those that are."""
    then, now = run.info().data, prepared.prompts.record
    stored = [row.get("prompt") for row in files.read_lines(run.held_out_file)]
    is_whole = len(stored) == then.held_out  # if not, it is written again
    is_same = not is_whole or to_json(stored) == to_json([row["prompt"] for row in prepared.prompts.held_out])
    if is_same and (then.train, then.held_out) == (now["train"], now["held_out"]):
        return []
    return ["which of the rows are held out, and which are trained on"]


def _refuse(run: RunFolder, changes: list[str], command: Sequence[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UsageError(
            f"{run.path} cannot be resumed, since this differs:{listed}\n"
            f"Undo that, or start a new run{_from_its_weights(run, command)}"
        )


def _from_its_weights(run: RunFolder, command: Sequence[str]) -> str:
    """The end of a sentence: the command that goes on from the run's latest weights, if it has any."""
    info = run.info()
    step = None if info.status == "finished" and run.has_final_weights else run.checkpoints.latest()
    if step is None and not run.has_final_weights:
        return "."
    has_warm_start = bool(info.recipe.fixed_warm_start)  # which its weights have had
    if command:
        flags = ["--set", "warm_start=none"] * has_warm_start + ["--from", str(run.path)]
        return f" from its weights: {shlex.join([*command, *flags, *['--checkpoint', str(step)] * bool(step)])}"
    recipe = "recipe.replace(warm_start=None)" if has_warm_start else "recipe"
    checkpoint = f", checkpoint={step}" if step else ""
    return f" from its weights (--from): kit.train({recipe}, parent={str(run.path)!r}{checkpoint})"


def reward_changes(run: RunFolder, recipe: Recipe, record: RecipeRecord, prepared: Prepared) -> RewardChanges:
    """Compare each reward by its scores on stored replies, or by its checksum where it cannot be replayed.

    `record` is the recipe's snapshot, whose settings are the run's. No tool or environment is run.
    """
    info, stored = run.info(), [*_held_out(run, prepared), *_rollouts(run, prepared)]
    old, changes = info.recipe, []
    is_upgraded = info.versions.get("grpo-kit") != installed("grpo-kit")
    is_proven = not (is_upgraded or recipe.is_multi_turn or recipe.eval.pass_at)  # pass@k's samples are not stored
    for member in recipe.rewards:
        if isinstance(member.function, OwnReward):  # its environment stands for it
            continue
        then, now = old.rewards[member.name], record.rewards[member.name]
        is_edited = then.checksum != now.checksum if then.checksum else then.definition != now.definition
        drift = _drift(member, recipe, stored, is_edited, is_built_in=not now.checksum)
        if drift.kind == "changed" and (now.checksum or not is_upgraded):  # a release may mend its own rewards
            changes.append(f"rewards.{member.name}: {drift.example}")
        elif drift.kind == "unreplayable" and is_edited:
            changes.append(f"rewards.{member.name}: {drift.example or EDITED}")
        is_proven &= drift.kind == "none"
    return RewardChanges(changes, is_proven)


def _drift(member: Member, recipe: Recipe, stored: Sequence[Stored], is_edited: bool, is_built_in: bool) -> Drift:
    if any(reward.is_judge for reward in built_ins([member.function])):  # it is paid for, and its options define it
        return Drift("none" if is_built_in else "unreplayable")
    reach = Reach(member.function)
    if recipe.environment and (needs_environments(member.function) or "environment" in reach.code):
        return Drift("unreplayable")
    # A built-in's options are the same, and one that runs code may be a little either side of its time limit.
    is_noisy = is_built_in or (not is_edited and bool(re.search("random", f"{reach.code} {reach.values}", re.I)))
    drift = drift_of(member, stored, recipe.grpo.reward_timeout, is_noisy=is_noisy)
    # Its state is not what it was then, so other scores are to be expected of the very same code.
    return Drift("unproven") if drift.kind == "changed" and reach.keeps_state and not is_edited else drift


def _held_out(run: RunFolder, prepared: Prepared) -> Iterator[Stored]:
    """The stored held-out replies: all of them, since to score them costs less than to sample them again."""
    rows = prepared.prompts.held_out
    for stage in STAGES:
        if rows and run.has_replies(stage, rows):
            yield from _as_batch(run.replies(stage), rows, range(len(rows)), prepared, {})


def _rollouts(run: RunFolder, prepared: Prepared) -> Iterator[Stored]:
    """Stored rollouts: whole groups, from steps spread over the run, those with the most distinct scores first."""
    if any(json.loads(to_json(row)) != row for row in prepared.prompts.held_out or prepared.prompts.first(8)):
        return  # such columns as dates, tuples and images are not stored as the rewards saw them
    # The other steps' groups were scored earlier.
    planned = {line["step"]: line.get("planned_steps") for line in run.metrics() if line.get("sampled_completions")}
    steps = list(planned)
    chosen = {steps[i * (len(steps) - 1) // (_STEPS - 1)] for i in range(_STEPS)} if steps else set()
    failures: dict[tuple[int, str], Record] = {}
    for event in run.events("reward_failure"):
        failures.setdefault((event["step"], event["text"]), {})[event["reward"]] = event["reason"]
    lines = (line for line in files.read_lines(run.rollouts_file) if line["step"] in chosen)
    for step, of_step in itertools.groupby(lines, lambda line: line["step"]):
        groups = [list(group) for _, group in itertools.groupby(of_step, lambda line: line["group"])]
        # A kill may have cut a group short.
        groups = [g for g in groups if len(g) == len(groups[0]) and "columns" in g[0] and any(map(_ended_then, g))]
        groups = sorted(groups, key=lambda group: -len({str(line["rewards"]) for line in group}))[:_GROUPS]
        replies = [line | {"failures": failures.get((step, line["text"]), {})} for group in groups for line in group]
        rows = [_row_of(group[0]) for group in groups for _ in group]
        state = {"global_step": step - 1, "max_steps": planned[step] or run.info().recipe.grpo.steps}
        yield from _as_batch(replies, rows, [group[0]["group"] for group in groups for _ in group], prepared, state)


def _ended_then(line: Record) -> bool:
    """Whether a reply has tokens of the step that trained on it. A group with no such reply was scored earlier."""
    return sum(count for _, count in line.get("ages", ())) < line["length"]


def _row_of(line: Record) -> Row:
    return line["columns"] | {"prompt": line["prompt"]} | ({} if line["answer"] is None else {"answer": line["answer"]})


def _as_batch(
    replies: Sequence[Record], rows: Sequence[Row], groups: Sequence[int], prepared: Prepared, state: Record
) -> Iterator[Stored]:
    """Replies as the rewards were shown them, which leaves out the episodes whose environment failed."""
    if not (places := [i for i, reply in enumerate(replies) if reply.get("stop_reason") != "failed"]):
        return
    both = zip(rows, replies, strict=True)
    rows = [row | {"prompt": observed(row["prompt"], reply.get("observation", ""))} for row, reply in both]
    ids = [(prepared.chat.encode_reply(r["text"]) + [0] * r["length"])[: r["length"]] for r in replies]
    batch = replace(
        Batch.of(rows, [reply["text"] for reply in replies], ids),
        group_ids=groups,
        turns=[reply.get("messages") or [{"role": "assistant", "content": reply["text"]}] for reply in replies],
        is_multi_turn=prepared.recipe.is_multi_turn,
    )
    scored = [Scored(replies[i]["rewards"], replies[i].get("failures", {}), {}) for i in places]
    yield Stored(batch.only(*places), scored, state)
