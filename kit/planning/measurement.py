"""The result of `kit plan --measure`."""

from collections.abc import Sequence
from dataclasses import dataclass

from kit.support.display import Block, Note, Table


@dataclass(frozen=True)
class Measurement:
    """One step at the longest lengths. What was not reached before memory ran out is None."""

    device: str
    on_gpu: bool
    limit_gib: float
    estimated_peak_gib: float
    """The plan's, for the device and the limit that were measured."""
    planned_micro_batch: int
    sequences: int
    """How many were sampled."""
    ran_out: str | None = None
    """A sentence that says where memory ran out."""
    peak_gib: float | None = None
    micro_batch: int | None = None
    sampled_tokens: int | None = None
    loading_seconds: float | None = None
    sampling_seconds: float | None = None
    update_seconds: float | None = None

    def blocks(self) -> Sequence[Block]:
        where = f"{self.device}, held to {self.limit_gib:.1f} GiB"
        if self.ran_out:
            return [Note(f"Measured on {where}: {self.ran_out}", "bold red")]
        sampled = f"sampling {self.sampled_tokens:,} tokens in {self.sequences} sequences, s"
        rows = [
            ("peak, GiB", f"{self.peak_gib:.2f}", f"{self.estimated_peak_gib:.2f}"),
            ("micro-batch", str(self.micro_batch), str(self.planned_micro_batch)),
            ("loading, s", f"{self.loading_seconds:.1f}", ""),
            (sampled, f"{self.sampling_seconds:.1f}", ""),
            ("one update, s", f"{self.update_seconds:.1f}", ""),
        ]
        return [
            Note(f"One worst-case step with random weights, on {where}:", "bold"),
            Table(["", "measured", "estimated"], rows),
        ]
