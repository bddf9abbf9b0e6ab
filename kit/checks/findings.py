"""Findings, the errors and warnings of `kit check`, and the result that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kit.support.display import Block, Note, Shown
from kit.support.text import shorten

Level = Literal["error", "warning"]
PENALTIES = ("repetition", "overlong")  # 0 is their full mark


def quoted(text: str, limit: int = 90) -> str:
    return repr(shorten(text, limit))


@dataclass(frozen=True)
class Finding:
    level: Level
    reward: str | None
    message: str
    by_design: bool = False
    """True of a built-in reward's partial credit, which training does not repeat each time."""
    disproved_above: float | None = None
    """For a finding that rests on invented replies: a real sample that scores over this outranks it."""

    def __str__(self) -> str:
        return f"{self.level}: {f'{self.reward} ' if self.reward else ''}{self.message}"


def warning(message: str, reward: str | None = None) -> Finding:
    return Finding("warning", reward, message)


@dataclass(frozen=True)
class Check(Shown):
    findings: Sequence[Finding]
    sampled: dict[str, Any] | None = None
    """What the model's own samples showed, if it was run."""
    sample_blocks: Sequence[Block] = field(default=(), repr=False)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def as_json(self) -> dict[str, Any]:
        findings = [{"level": f.level, "reward": f.reward, "message": f.message} for f in self.findings]
        return {"findings": findings} | ({"sampled": self.sampled} if self.sampled else {})

    def _blocks(self) -> Sequence[Block]:
        ordered = sorted(self.findings, key=lambda finding: finding.level, reverse=True)  # errors last, in view
        notes = [Note(str(finding), "red" if finding.level == "error" else "yellow") for finding in ordered]
        errors = len(self.errors)
        closing = f"{'Failed' if errors else 'Passed'}: {errors} errors, {len(self.findings) - errors} warnings."
        return [*self.sample_blocks, *notes, Note(closing, "bold")]
