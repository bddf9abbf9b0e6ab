"""From a thinking model's tokens to its score, on the real chat templates, with the markers as special tokens."""

import pytest

from kit import rewards
from tests.support import tiny
from tests.unit.rendering.test_chat_format import HARMONY, QUESTION, reply_to, shipped, with_markers

GEMMA = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
FORMATS = {
    "gpt-oss": (shipped("gptoss"), HARMONY, "<|return|>", "<|channel|>analysis<|message|>{}",
                "<|end|><|start|>assistant<|channel|>final<|message|>{}"),
    "gemma4": (shipped("gemma4"), GEMMA, "<turn|>", "<|channel>thought\n{}", "<channel|>{}"),
    "magistral": (tiny.CHATML, ["[THINK]", "[/THINK]"], "<|im_end|>", "[THINK]{}", "[/THINK]{}"),
    "qwen3.5": (shipped("qwen3_5_think"), ["<think>", "</think>"], "<|im_end|>", "{}", "</think>\n\n{}"),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("reward", "form"), [
    (rewards.correctness(), "<answer>{}</answer>"), (rewards.correctness(), "\\boxed{{{}}}"),
    (rewards.correctness(lenient=True), "It is {}."), (rewards.exact_match(), "{}"),
])  # fmt: skip
def test_only_what_follows_the_thinking_is_the_answer(tmp_path, name, reward, form):
    template, markers, end, thinking, final = FORMATS[name]
    chat = with_markers(tmp_path, template, markers, eos=end)
    right, wrong = form.format(7), form.format(6)
    written = [thinking.format(wrong) + final.format(right), thinking.format(right) + final.format(wrong)]
    written.append(thinking.format(right))  # truncated while it thought
    texts = [reply_to(chat, [QUESTION], text) for text in written]
    assert reward(prompts=["3 + 4?"] * 3, completions=texts, answer=["7"] * 3) == [1, 0, 0]
