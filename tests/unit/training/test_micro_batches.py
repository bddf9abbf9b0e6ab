"""Micro-batches are filled by the room that they take, and give way when memory runs out."""

from types import SimpleNamespace

import pytest

from kit.support.errors import OutOfMemory
from kit.training.micro_batches import MicroBatcher

LENGTHS = [10, 3, 3, 4, 5, 5, 1, 1]  # in a context of 10


@pytest.mark.parametrize(("size", "by_rows", "room", "can_checkpoint", "counts", "size_after"), [
    (2, False, 99, False, [4, 4], 2),
    (2, True, 99, False, [2, 2, 2, 2], 2),
    (2, False, 10, True, [4, 4], 2),  # checkpointing doubles the room, and is tried first
    (2, False, 10, False, [1, 3, 2, 2], 1),
    (64, False, 10, False, [1, 3, 2, 2], 1),
    (4, True, 13, False, [2, 2, 2, 2], 2),
])  # fmt: skip
def test_filling_and_giving_way(size, by_rows, room, can_checkpoint, counts, size_after):
    learner = fake(can_checkpoint)

    def work(micro_batches):
        if max(map(sum, micro_batches)) > room * (2 if learner.checkpoints else 1):
            raise OutOfMemory("Scripted.")
        return micro_batches

    batcher = MicroBatcher(learner, size, by_rows, print)
    found = batcher.run(work, LENGTHS)
    assert [length for each in found for length in each] == LENGTHS
    assert (list(map(len, found)), batcher.size) == (counts, size_after)


def test_it_gives_up_only_after_one_completion_at_a_time():
    tried = []

    def work(micro_batches):
        tried.append(max(map(len, micro_batches)))
        raise OutOfMemory("Scripted.")

    with pytest.raises(OutOfMemory, match="one completion at a time"):
        MicroBatcher(fake(False), 2, False, print).run(work, LENGTHS)
    assert tried == [4, 3, 1]


def fake(can_checkpoint):
    def start_checkpointing():
        is_new, learner.checkpoints = can_checkpoint and not learner.checkpoints, can_checkpoint
        return is_new

    learner = SimpleNamespace(checkpoints=False, size_of=lambda lengths: sum(lengths) / 10)
    learner.start_checkpointing, learner.discard_gradient = start_checkpointing, lambda: None
    return learner
