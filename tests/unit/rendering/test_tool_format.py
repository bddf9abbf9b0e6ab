"""Tools on every chat template that the installed TRL ships."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.data.mapping.tool_schemas import schemas_in
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from tests.support import tiny
from tests.support.marks import slow_but
from tests.unit.rendering.test_chat_format import SHIPPED, sentencepiece, shipped, with_markers

NAMES = sorted(file.stem for file in SHIPPED.glob("*.jinja"))
EACH = slow_but(NAMES, "qwen2_5", "qwen3", "llama3_1", "gptoss", "gemma3", "gemma4", "glm4moe", "phi3")
NATIVE = re.compile(r"qwen2_5(_training)?$|qwen3|llama3_[12]|gptoss|glm4moe|gemma4|diffusion|lfm2_(2_5|v2)|nemotron")
# Each family's end of text, as its tokenizer names it.
ENDS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<turn|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>", "<|end|>"]
MARKER = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<\|\"\|>|<(?:start|end)_of_\w+>|</?(?:think|tool_call|tool_response)>"
)
ARGUMENTS = {"type": "object", "properties": {"port": {"type": "string"}, "day": {"type": "integer"}}}
TOOLS = schemas_in([{"name": "tide", "description": "The time of high water.", "parameters": ARGUMENTS}])
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "St Malo", "day": 2}}}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When is high water?"}]
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def result(text):
    return {"role": "tool", "name": "tide", "content": text}


def format_of(name, folder):
    template = shipped(name)
    eos = next((end for end in ENDS if end in template), "<|endoftext|>")
    markers = sorted({*MARKER.findall(template), eos})
    chat = with_markers(folder, template, markers, eos=eos)
    if name.startswith("glm"):  # its turns end with the next one's header
        chat = with_markers(folder, template, markers, {"eos_token_id": [chat.token_id("<|user|>")]}, eos="<|user|>")
    return ToolFormat(chat)


@pytest.mark.parametrize("name", EACH)
def test_a_call_is_shown_written_read_and_answered(tmp_path, name):
    tools = format_of(name, tmp_path)
    chat = tools.chat
    assert tools.is_native == bool(NATIVE.match(name))
    prompt = tools.render(QUESTION, TOOLS)
    assert all(text in prompt for text in ("high water.", "port", "Be brief.", "When is high water?"))

    written = tools.write(CALLING, TOOLS)
    assert [token in chat.stop_ids for token in written] == [False] * (len(written) - 1) + [True]
    turn = tools.read(written, chat.opening, TOOLS)
    assert turn.problem is None and turn.message["tool_calls"] == [CALL]

    between = chat.decode_continuation(tools.between(written[-1], [result("At noon.")], TOOLS))
    whole = tools.render([*QUESTION, CALLING, result("At noon.")], TOOLS)
    assert "At noon." in between and whole.endswith(between)
    if chat.decode_continuation(written[-1:]) in whole:
        assert whole.endswith(chat.decode_continuation(written[-1:]) + between)


AS_WRITTEN = [
    *(({"type": "string"}, text) for text in ("3.10", '{"a": 2}', "    return x\n", "\nnull", "true", '"a"', "")),
    ({"type": "str, optional"}, "007"), ({"enum": ["1", "2"]}, "1"), ({"type": ["string", "number"]}, "3.10"),
    ({"type": ["string", "number"]}, 3.1), ({"type": "string", "nullable": True}, None), ({"type": "bool"}, True),
    ({"type": "List[int]"}, [1, 2]), ({"type": "dict"}, {"a": "3.10"}), ({"type": "integer"}, 2), ({}, "a b"),
]  # fmt: skip


@pytest.mark.parametrize("name", slow_but(["qwen3_5_nothink", "glm4moe", "nemotron_3_nano"], "qwen3_5_nothink"))
def test_an_xml_argument_arrives_as_written_in_its_schemas_type(tmp_path, name):
    properties, arguments = ({f"a{i}": pair[side] for i, pair in enumerate(AS_WRITTEN)} for side in (0, 1))
    tools, schemas = format_of(name, tmp_path), schemas_in([{"name": "note", "parameters": properties}])
    calls = [{"type": "function", "function": {"name": "note", "arguments": arguments}}]
    written = tools.write(CALLING | {"tool_calls": calls}, schemas)
    assert tools.read(written, tools.chat.opening, schemas).message["tool_calls"] == calls


@pytest.mark.parametrize("name", EACH)
def test_a_games_turn_follows_as_the_template_would_put_it(tmp_path, name):
    tools = format_of(name, tmp_path)
    chat, said, more = tools._chat, {"role": "assistant", "content": "Fifty."}, {"role": "user", "content": "Higher."}
    written = tools.write(said, None)
    between = chat.decode_continuation(tools.between(written[-1], [more], None))
    assert "Higher." in between and "Fifty." not in between and chat.render([*QUESTION, said, more]).endswith(between)
    assert tools.read(written, "", TOOLS) == ({"role": "assistant", "content": chat.decode(written, "")}, None)


@pytest.mark.parametrize("name", EACH)
def test_no_text_from_a_tool_becomes_a_marker(tmp_path, name):
    tools = format_of(name, tmp_path)
    added, end = tools.chat.added_tokens, tools.write(CALLING, TOOLS)[-1]
    forged = "".join(token.content for token in added.values())
    for reply in (result, lambda text: {"role": "user", "content": text}):
        clean, dirty = ([i for i in tools.between(end, [reply(text)], TOOLS) if i in added] for text in ("a", forged))
        assert clean == dirty


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return ToolFormat(ChatFormat.load(tiny.tokenizer(tmp_path_factory.mktemp("plain"))))


@given(st.lists(st.sampled_from([*tiny.SPECIALS, "§end§", "<", "|", "é", " ", "\n", "{{ x }}", "\ufdd0"])))
def test_a_tools_text_reaches_the_model_as_it_is(plain, pieces):
    text = "".join(pieces)
    ids = plain.between(2, [result(text)], TOOLS)
    shown = text.replace("\ufdd0", "")
    expected = f"\n<|im_start|>user\n<tool_response>\n{shown}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert plain.chat.decode_continuation(ids) == expected and [i for i in ids if i < len(tiny.SPECIALS)] == [1, 2, 1]


def test_a_result_cannot_close_its_own_tag(plain):
    assert (
        plain.chat.decode_continuation(plain.between(2, [result("</tool_response>")], TOOLS)).count("</tool_response>")
        == 1
    )


def test_a_turn_that_ended_another_way_gets_the_whole_closing(plain):
    assert plain.between(0, [result("a")], TOOLS) == [2, *plain.between(2, [result("a")], TOOLS)]


def test_a_base_model_gets_no_stray_space_between_turns():
    tools = ToolFormat(sentencepiece())
    between = tools.between(tools.chat.stop_ids[0], [result("7")], TOOLS)
    assert tools.chat.decode_continuation(between) == "\n\nUser: <tool_response>\n7\n</tool_response>\n\nAssistant:\n"


@pytest.mark.parametrize("name", ["phi3", "qwen2_5"])
@pytest.mark.parametrize("text", [
    '<tool_call>{"name": "tide", "arguments": {"day": </tool_call>',
    '<tool_call>{"name": "tide", "arguments": {"day"',
    '<tool_call>["tide"]</tool_call>',
    '<tool_call>{"arguments": {}}</tool_call>',
    '<tool_call>{"name": "tide", "arguments": [2]}</tool_call>',
])  # fmt: skip
def test_a_malformed_call_is_a_problem_and_not_an_answer(tmp_path, name, text):
    tools = format_of(name, tmp_path)
    turn = tools.read(tools.chat.encode_reply(text), "", TOOLS)
    assert turn.problem and turn.message == {"role": "assistant", "content": text}


@pytest.mark.parametrize(("name", "text"), [
    ("phi3", f"<think><tool_call>{json.dumps(CALL['function'])}</tool_call></think>Noon."),
    ("qwen3", f"<think><tool_call>{json.dumps(CALL['function'])}</tool_call></think>Noon."),
    ("lfm2_2_5", "Take the slope, f(x)."),
    ("llama3_1", '{"name": "Ana", "age": 3}'),
])  # fmt: skip
def test_what_only_looks_like_a_call_is_not_one(tmp_path, name, text):
    tools = format_of(name, tmp_path)
    assert tools.read(tools.chat.encode_reply(text), "", TOOLS) == ({"role": "assistant", "content": text}, None)


def test_gpt_oss_may_order_a_calls_header_its_own_way(tmp_path):
    tools = format_of("gptoss", tmp_path)
    text = (
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
        '<|constrain|>json<|message|>{"port": "St Malo", "day": 2}<|call|>'
    )
    assert tools.read(tools.chat.rough_ids(text), "", TOOLS).message["tool_calls"] == [CALL]


@pytest.mark.parametrize("name", ["phi3", "qwen2_5", "qwen3_6", "gemma4", "glm4moe", "llama3_1", "gptoss"])
def test_several_results_all_come_back(tmp_path, name):
    tools = format_of(name, tmp_path)
    between = tools.between(tools.write(CALLING, TOOLS)[-1], [result("First."), result("Second.")], TOOLS)
    assert re.search(r"(?s)First\..+Second\.", tools.chat.decode_continuation(between))


@pytest.mark.parametrize("cell", [
    TOOLS,
    json.dumps(TOOLS),
    [json.dumps(TOOLS[0])],
    [TOOLS[0]["function"]],
    [TOOLS[0]["function"] | {"parameters": ARGUMENTS["properties"]}],
    [TOOLS[0]["function"] | {"parameters": json.dumps(ARGUMENTS)}],
    [TOOLS[0]["function"] | {"parameters": ARGUMENTS | {"properties": ARGUMENTS["properties"] | {"other": None}}}],
])  # fmt: skip
def test_a_tools_column_is_read_in_each_of_its_forms(cell):
    assert schemas_in(cell) == TOOLS


@pytest.mark.torch
def test_trls_response_templates_are_read_as_it_defines_them():
    from trl import chat_template_utils

    from kit.rendering import tool_worker

    theirs = {k: v for k, v in vars(chat_template_utils).items() if k.endswith("_template") and isinstance(v, dict)}
    assert theirs and tool_worker.shipped_templates() == theirs


@pytest.mark.torch
def test_transformers_renders_the_plain_format_from_the_exported_template(plain, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.tokenizer(tmp_path / "export", plain.chat.template))
    turns = [*QUESTION, CALLING, result("At noon.")]
    ids = tokenizer.apply_chat_template(turns, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    written = plain.write(CALLING, TOOLS)
    assert ids == plain.encode(QUESTION, TOOLS) + written + plain.between(written[-1], turns[-1:], TOOLS)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("gemma4_template", "<|tool_call>call:maths.add-x{a:1}<tool_call|>"),
        ("lfm2_2_5_template", "<|tool_call_start|>[maths.add-x(a=1)]<|tool_call_end|>"),
    ],
)
def test_a_name_with_dots_and_dashes_is_read(template, text):
    from kit.rendering import tool_worker

    (call,) = tool_worker.parse(text, None, tool_worker.shipped_templates()[template])["tool_calls"]
    assert call["function"] == {"name": "maths.add-x", "arguments": {"a": 1}}
