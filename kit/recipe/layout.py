"""A tag layout: the one source of the system prompt, the parser and the ideal reply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kit.support.errors import UsageError

TAG_NAME = r"[^\W\d][\w-]{0,63}"


@dataclass(frozen=True)
class Layout:
    tags: Sequence[str] = ("reasoning", "answer")
    """The blocks of a reply, in order."""
    openings: Mapping[str, str] = field(default_factory=dict)
    """The words that a block starts with, by tag."""
    instruction: str = ""
    """A sentence added to the system prompt, after the template."""

    def __post_init__(self) -> None:
        tags = (self.tags,) if isinstance(self.tags, str) else tuple(self.tags)
        names = [tag for tag in tags if isinstance(tag, str) and re.fullmatch(TAG_NAME, tag)]
        if not tags or len(set(names)) != len(tags):
            raise UsageError(f"Tags are distinct bare names, such as ['think', 'answer']; got {list(tags)}.")
        object.__setattr__(self, "tags", tags)

    @property
    def system_prompt(self) -> str:
        return f"Respond in the following format:\n{self.template}\n{self.instruction}".rstrip()

    @property
    def template(self) -> str:
        return self.fill(dict.fromkeys(self.tags, "..."))

    @property
    def markers(self) -> list[str]:
        return [marker for tag in self.tags for marker in (f"<{tag}>", f"</{tag}>")]

    def fill(self, contents: Mapping[str, str]) -> str:
        return "\n".join(
            "\n".join(filter(None, [f"<{tag}>", self.openings.get(tag), contents[tag], f"</{tag}>"]))
            for tag in self.tags
        )

    def reply(self, working: str, answer: str) -> str:
        """A reply in this layout: the working in the blocks before `answer`, and the answer from there on."""
        first_answer = self.tags.index("answer") if "answer" in self.tags else len(self.tags) - 1
        if "aha" in self.tags and not re.search(r"\baha\b", working, re.IGNORECASE):
            working += "\nAha, that is it."
        return self.fill({tag: working if i < first_answer else answer for i, tag in enumerate(self.tags)})
