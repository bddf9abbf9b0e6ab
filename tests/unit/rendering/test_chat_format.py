import asyncio
import importlib.util
import json
from datetime import datetime
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import kit
from kit.commands.preflight import chat_format
from kit.core.protocols import Sample, SamplingParams
from kit.rendering.chat_format import ChatFormat
from kit.rendering.stop_strings import StopStrings
from kit.rollouts.single_turn import SingleTurn
from tests import scripted
from tests.support import tiny

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
NO_SYSTEM = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + tiny.CHATML
DEAF = tiny.CHATML.replace("for m in messages", "for m in messages if m['role'] != 'system'")


def chat(tmp_path, template, **options):
    return ChatFormat.load(tiny.tokenizer(tmp_path / "model", template, **options))


@pytest.mark.torch
@pytest.mark.parametrize("template", [
    tiny.CHATML,
    "{%- for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
    "{% if m.role == 'user' %}{% break %}{% endif %}{% endfor %}",
])  # fmt: skip
def test_it_gives_the_ids_that_transformers_gives(tmp_path, template):
    import transformers

    ours = chat(tmp_path, template).encode(MESSAGES)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert ours == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("template", [NO_SYSTEM, DEAF])
def test_a_system_prompt_folds_into_the_users_turn(tmp_path, template):
    assert chat(tmp_path, template).render(MESSAGES).startswith("<|im_start|>user\nBe brief.\n\nHéllo<|im_end|>")


@pytest.mark.parametrize(
    "template", [tiny.CHATML, "{{ bos_token }}" + tiny.CHATML, "{{ bos_token * 2 }}" + tiny.CHATML, None]
)
def test_exactly_one_bos(tmp_path, template):
    ids = chat(tmp_path, template, wrap="<s> $A").encode(MESSAGES)
    assert ids[0] == 3 and ids.count(3) == 1


def test_a_base_model_gets_a_plain_template(tmp_path):
    assert chat(tmp_path, None).render(MESSAGES) == "Be brief.\n\nUser: Héllo\n\nAssistant:\n"


def test_the_templates_end_of_turn_stops_a_completion_too(tmp_path):
    assert chat(tmp_path, tiny.CHATML, eos="<|endoftext|>").stop_ids == [2, 0]


def test_a_tag_that_the_template_opens_is_part_of_the_reply(tmp_path):
    thinking = chat(tmp_path, tiny.CHATML.replace("assistant\\n", "assistant\\n<think>\\n"))
    reply = "<think>\nHm.</think><answer>7</answer>"
    ids = thinking.encode_reply(reply)
    assert thinking.decode(ids) == reply and len(ids) == len(reply) - len("<think>\n") + 1


SHIPPED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QUESTION = {"role": "user", "content": "3 + 4?"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 3}}}
TOOL_TURNS = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "seven"}]
HARMONY = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|return|>"]


def shipped(name):
    return (SHIPPED / f"{name}.jinja").read_text(encoding="utf-8")


def begun(text):
    return [QUESTION, {"role": "assistant", "content": text}]


def with_markers(tmp_path, template, markers, config=None, **options):
    folder = Path(tiny.tokenizer(tmp_path / "model", template, **options))
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(markers)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config or {}))
    return ChatFormat.load(str(folder))


def sentencepiece():
    """As Llama 2's: a word's space is part of it, and what is not in the vocabulary is spelt in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "7", "▁a", "▁7"]
    merges = [("▁", "a"), ("▁", "7")]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens([AddedToken("</s>"), AddedToken("[/THINK]")])
    return ChatFormat(backend=backend, variables={"eos_token": "</s>"})


def reply_to(chat, prompt, text):
    ids = [*chat.rough_ids(text), chat.stop_ids[0]]
    sampler = AsyncMock(**{"generate.return_value": Sample(ids, [0.0] * len(ids), True)})
    episode = asyncio.run(SingleTurn(chat)({"prompt": prompt}, sampler, SamplingParams(len(ids)), 0))
    assert episode.completion_ids == ids and len(episode.messages) == 1
    return episode.text


@pytest.mark.parametrize(("markers", "text"), [
    (["[THINK]", "[/THINK]"], "[THINK]try 6[/THINK]7"),
    (["<|channel>", "<channel|>"], "<|channel>thought\ntry 6<channel|>7"),
    (["<|START_THINKING|>", "<|END_THINKING|>"], "<|START_THINKING|>try 6<|END_THINKING|>7"),
    ([], "6<s>7<|im_start|>8"),
])  # fmt: skip
def test_rewards_see_every_marker_but_the_end_and_the_padding(tmp_path, markers, text):
    marked = with_markers(tmp_path, tiny.CHATML, markers, {"pad_token_id": 4, "eos_token_id": [2, 0]})
    assert marked.decode(marked.rough_ids(f"<|spare|>{text}<|endoftext|><|im_end|>")) == text


def test_only_the_end_of_a_turn_is_hidden_from_rewards(recipe):
    kept = chat_format(recipe, recipe.model.name)
    assert kept.decode(kept.rough_ids("<s>6<|spare|>7<|im_end|>")) == "<s>6<|spare|>7"


def test_a_pad_id_that_is_an_ordinary_token_stays_in_the_reply(tmp_path):
    assert with_markers(tmp_path, tiny.CHATML, [], {"pad_token_id": 5}).decode([5]) == "!"


def test_an_encoder_decoders_start_tokens_are_hidden_and_it_continues_no_reply(tmp_path):
    t5 = with_markers(tmp_path, None, [], {"is_encoder_decoder": True, "decoder_start_token_id": 0})
    assert reply_to(t5, [{"role": "user", "content": "Close <b>"}], "<|endoftext|><s>7<|spare|>") == "7<|spare|>"
    with pytest.raises(kit.KitError, match="cannot continue"):
        t5.encode(begun("It is"))


@pytest.mark.parametrize("last", ["<|return|>", "<|end|>"])
def test_the_end_of_a_channel_is_not_the_end_of_the_reply(tmp_path, last):
    oss = with_markers(tmp_path, shipped("gptoss").replace("<|return|>", last), HARMONY, eos="<|return|>")
    thinking = "<|channel|>analysis<|message|>6<|end|><|start|>assistant"
    text = reply_to(oss, [QUESTION], f"{thinking}<|channel|>final<|message|>7")
    assert text == f"{thinking}<|channel|>final<|message|>7" and oss.stop_ids == [oss.token_id("<|return|>")]
    assert "<|channel|>final<|message|>7<|end|>" in oss.render([QUESTION, oss.as_message(text), QUESTION])


@pytest.mark.parametrize(("ending", "opening"), [
    ("[THINK]", "[THINK]"), ("<think>\\n\\n</think>\\n", ""),
    ("' + ('' if '?' in messages[-1].content else '<think>') + '", ""),
    ("' + ('<think>' if '?' in messages[-1].content else '') + '", "<think>"),
])  # fmt: skip
def test_what_a_template_opens_is_found_for_each_prompt(tmp_path, ending, opening):
    opened = chat(tmp_path, tiny.CHATML.replace("assistant\\n", "assistant\\n" + ending))
    assert reply_to(opened, [QUESTION], "7") == opening + "7"


@pytest.mark.parametrize(("name", "start", "text"), [
    ("qwen2_5", "It is ", "It is  7"), ("llama3_2", "It is ", "It is 7"), ("deepseek_r1_distill", "It", "It 7"),
])  # fmt: skip
def test_a_last_turn_of_the_assistants_is_continued(tmp_path, name, start, text):
    continued = chat(tmp_path, shipped(name))
    assert continued.render(begun(start)).endswith(text.removesuffix(" 7"))
    assert reply_to(continued, begun(start), " 7") == text


def test_a_continued_reply_keeps_its_first_space_and_a_warm_start_does_not_repeat_it(tmp_path):
    assert reply_to(sentencepiece(), begun("It is"), "7") == "It is 7"  # the token is "▁7"
    plain = chat(tmp_path, tiny.CHATML)
    assert plain.decode(plain.encode_reply("It is 7", "It is")) == " 7"


def test_a_start_that_the_template_would_lose_is_refused(tmp_path):
    with pytest.raises(TemplateError, match="drops or rewrites"):
        chat(tmp_path, shipped("deepseek_r1_distill")).render(begun("<think>Hm.</think>It is"))


@pytest.mark.parametrize("template", [None, shipped("gptoss"), shipped("qwen3")], ids=["plain", "gpt-oss", "qwen3"])
def test_a_tool_call_needs_no_content(tmp_path, template):
    text = chat(tmp_path, template).render([QUESTION, TOOL_TURNS[0] | {"content": None}, TOOL_TURNS[1]])
    assert "add" in text and "seven" in text and "None" not in text


def test_the_date_in_a_prompt_is_the_formats_own():
    assert "03 Feb 2021" in ChatFormat(shipped("llama3_2"), now=datetime(2021, 2, 3)).render([QUESTION])


@pytest.mark.torch
def test_trls_templates_render_as_in_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    def attempt(render, *arguments, **options):
        try:
            return render(*arguments, **options)
        except (TemplateError, TypeError, ValueError):
            return None

    starts = ["It is", "It is ", "<think>\nHm", "<think>\nHm\n</think>\n\nIt", ""]
    tokens, compared = {"bos_token": "<s>", "eos_token": "</s>"}, 0
    for file in SHIPPED.glob("*.jinja"):
        template = shipped(file.stem)
        for messages in [[QUESTION], [*begun("7"), QUESTION], [QUESTION, *TOOL_TURNS], *map(begun, starts)]:
            how = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
            theirs = attempt(render_jinja_template, [messages], chat_template=template, **{how: True}, **tokens)
            assert attempt(ChatFormat(template, tokens).render, messages) == (theirs and theirs[0][0]), file.stem
            compared += bool(theirs)
    assert compared > 400


texts = st.lists(st.sampled_from(["a", " a", "7", "\n", "é", "🙂", "[/THINK]"]), min_size=1, max_size=12).map("".join)
PIECES = sentencepiece()


@given(texts, st.lists(st.sampled_from(["\n", "a\n", " a", "🙂é", "[/THINK]7", "77"]), min_size=1, max_size=2))
def test_a_stop_string_is_found_at_the_same_token_while_sampling_and_afterwards(text, stop):
    ids, strings = PIECES.rough_ids(text), StopStrings(stop, PIECES)
    ends = range(1, len(ids) + 1)
    expected = next(
        (end for end in ends if any(string in PIECES.decode_continuation(ids[:end]) for string in stop)), None
    )
    assert next((end for end in ends if strings.completed_by(ids[:end])), None) == expected
    assert strings.end_of(ids[:expected]) == strings.end_of(ids) == expected


def test_a_stop_string_ends_replies_in_training_and_evaluation(recipe, monkeypatch, no_charts):
    scripted.install(monkeypatch, lambda chat, request, copy: chat.rough_ids(f"{copy}.;more and more"))
    run = kit.train(recipe.replace({"grpo.stop": [".;"], "grpo.steps": 1}), "run", check=False)
    lines = tiny.lines(run, "rollouts") + tiny.lines(run, "replies/after")
    assert {(line["text"][1:], line["cut_off"]) for line in lines} == {(".;", False)}
    with pytest.raises(kit.KitError, match="up to 100 strings"):
        kit.train(recipe.replace({"grpo.stop": ["x" * 1001]}), "long")
