"""Reading tagged blocks, and leaving out the thinking. Every scan is linear, whatever the model wrote."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kit.recipe.layout import TAG_NAME

_THINKING = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM and most others
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # EXAONE Deep
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<mm:think>": "</mm:think>",  # MiniMax
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
_THINKING_MARKER = re.compile("|".join(map(re.escape, [*_THINKING, *_THINKING.values()])))
_THOUGHTS = _THINKING | {"<reasoning>": "</reasoning>", "<|channel|>analysis<|message|>": "<|end|>"}
_THOUGHT_MARKER = re.compile("|".join(map(re.escape, [*_THOUGHTS, *_THINKING.values()])))
_FINAL_CHANNEL = re.compile(r"(?s).*<\|channel\|>final[^<]{0,20}(?:<\|constrain\|>[^<]{0,20})?<\|message\|>")
_ANALYSIS_CHANNEL = re.compile(r"(?s)<\|channel\|>analysis.*?(?:<\|end\|>|<\|call\|>|\Z)")
_WRAPPER = re.compile(r"<\|start\|>assistant|<\|(?:end|return|(?:START|END)_(?:RESPONSE|TEXT))\|>")


class Block(NamedTuple):
    start: int
    end: int
    content: str

    @property
    def is_filled(self) -> bool:
        """Whether a block has content: not when it is empty, or holds the template's own dots."""
        return bool(self.content.strip(" \t\r\n.…").strip())


def blocks(text: str, tag: str, position: int = 0) -> Iterator[Block]:
    opening, closing = f"<{tag}>", f"</{tag}>"
    while (close := text.find(closing, position)) >= 0:
        start = text.rfind(opening, position, close)
        position = close + len(closing)
        if start >= 0:
            yield Block(start, position, text[start + len(opening) : close])


def boxed(text: str) -> list[str]:
    """The contents of each complete, outermost \\boxed{...}."""
    found: list[str] = []
    position = 0
    while (start := text.find("\\boxed", position)) >= 0:
        position = start + len("\\boxed")
        position += text.startswith(" {", position)
        if not text.startswith("{", position):
            continue
        opened, depth = position, 1
        while depth:
            close = text.find("}", position + 1)
            if close < 0:
                return found
            depth += text.count("{", position + 1, close) - 1
            position = close
        found.append(text[opened + 1 : position])
    return found


def without_thinking(text: str) -> str:
    """A reply's text outside the model's thinking and the layout's `<reasoning>` block.

    Thinking that never closes runs to the end. A close with no opening ends thinking that the prompt began.
    """
    if final := _FINAL_CHANNEL.match(text):
        text = text[final.end() :]
    text = _ANALYSIS_CHANNEL.sub("", text)
    visible: list[str] = []
    position = 0
    while marker := _THINKING_MARKER.search(text, position):
        if closing := _THINKING.get(marker[0]):
            visible.append(text[position : marker.start()])
            close = text.find(closing, marker.end())
            position = len(text) if close < 0 else close + len(closing)
        else:
            visible, position = [], marker.end()
    visible.append(text[position:])
    return _without_reasoning(_WRAPPER.sub("", _joined(visible)))


def thinking_in(text: str) -> str:
    """A reply's thinking, in any model's markers or in `<reasoning>`. Thinking that never closes runs to the end."""
    thoughts, position = [], 0
    while marker := _THOUGHT_MARKER.search(text, position):
        if closing := _THOUGHTS.get(marker[0]):
            close = text.find(closing, marker.end())
            end = len(text) if close < 0 else close
            thoughts.append(text[marker.end() : end].strip())
            position = end + len(closing)
        else:
            thoughts.append(text[position : marker.start()].strip())  # the prompt began it
            position = marker.end()
    return _joined(thoughts)


def _without_reasoning(text: str) -> str:
    """Remove `<reasoning>` blocks. An open one ends at `<answer>`: other rewards score the layout."""
    visible = []
    position = 0
    while (start := text.find("<reasoning>", position)) >= 0:
        visible.append(text[position:start])
        close = text.find("</reasoning>", start)
        if close < 0:
            answer = text.find("<answer>", start)
            position = len(text) if answer < 0 else answer
            break
        position = close + len("</reasoning>")
    return _joined([*visible, text[position:]])


def _joined(parts: list[str]) -> str:
    """Join parts on separate lines, so that the words on either side of a thought do not run together."""
    return "\n".join(part for part in parts if part)


def open_tag(prompt: str) -> str:
    """The tag that a rendered prompt leaves open for the model, such as `<think>\\n`, or nothing."""
    match = re.search(rf"<{TAG_NAME}>\s*\Z", prompt[-80:])
    return match[0] if match else ""
