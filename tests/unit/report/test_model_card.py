"""What an export says and stores, where that needs no weights."""

import pytest

from kit.backends.export.stop_sequences import sequence_bias
from kit.rendering.chat_format import ChatFormat
from kit.report.model_card import model_card
from kit.report.prompt_format import PromptFormat
from tests.support import tiny
from tests.unit.report.test_prompt_format import RECORD


@pytest.mark.parametrize(("model", "name"), [("/home/me/runs/big", "big"), (None, "its own starting weights")])
def test_a_card_names_the_teacher_and_not_its_hint(model, name):
    info = RECORD.replace(recipe=RECORD.recipe.replace(teacher={"model": model, "hint": "f('SECRET')", "bits": 16}))
    card = model_card(info, "a/b", "merged", PromptFormat(), "", None, None)
    assert f"Its teacher was {name}, given a hint" in card and "SECRET" not in card and "/home/me" not in card


def test_a_stop_string_is_stored_as_the_model_tokenised_it(tmp_path):
    chat = ChatFormat.load(tiny.tokenizer(tmp_path / "model"))
    chat.backend.add_tokens([".</"])
    found = sequence_bias(["</a>", "\nQ"], ["So.</a>", "no stop", "<|endoftext|></a>"], chat)
    assert {chat.decode_continuation(ids): bias > 0 for ids, bias in found} == {
        "</a><|im_end|>": True,
        ".</a><|im_end|>": True,
        "\nQ<|im_end|>": True,
        "<|im_end|>\n<|im_start|>assistant\nQ<|im_end|>": False,  # which cancels the last, as a reply begins
    }
    assert sequence_bias(["<|endoftext|>"], [], chat) == []  # transformers would raise at the id 0
