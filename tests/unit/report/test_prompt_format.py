"""What a run put around its prompts, as `kit chat` and the Modelfile get it back."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.rendering.chat_format import ChatFormat
from kit.report.model_card import model_card
from kit.report.modelfile import modelfile
from kit.report.prompt_format import PromptFormat
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import UsageError
from tests.support import tiny

RECORD = RunFolder(Path(__file__).parents[2] / "fixtures/run-format-1").info()
GRPO = RECORD.recipe.grpo.replace(max_prompt_tokens=5000, max_new_tokens=8)
TEXT = st.lists(st.sampled_from([*'a"{}\\`\n\r\t é\u00a0\u200d', '"""', "{{ .X }}"]), max_size=8).map("".join)


def record(system="", **data):
    recipe = RECORD.recipe.replace(data=RECORD.recipe.data.replace(system=system, **data))
    return RECORD.replace(system_prompt=system, recipe=recipe)


def prompt_format_of(template, seen, **data):
    run = RunFolder("run")
    run.write(record(template=template, **data))
    files.write_lines(run.rollouts_file, [{"prompt": [{"role": "user", "content": text}]} for text in seen])
    return PromptFormat.of(run)


@pytest.mark.parametrize(
    ("template", "seen", "data", "inputs"),
    [
        (None, ["1"], {}, ["prompt"]),
        ("Q: {question}", ["Q: 1"], {}, ["question"]),
        ("Q: {Frage}", ["Q: 1"], {"prompt": "frage"}, ["Frage"]),
        ("{context} {Question}", ["c 1"], {}, ["Question", "context"]),
        ("{question} {body} {prompt}", ["q 1 1"], {"prompt": "body"}, ["body", "question"]),
        ("{prompt} {text}", ["1 t"], {}, ["prompt", "text"]),
        ("{prompt} {choices[0]} {meta.topic}", ["1 a t"], {}, ["prompt", "choices[0]", "meta.topic"]),
        ("{prompt} as <a>{answer}</a>", ["1 as <a>{answer}</a>"], {}, ["prompt"]),
        ("{prompt} {unit}", ["f'{unit}' m", "2 m"], {}, ["prompt", "unit"]),
        (r"{prompt} {context} \boxed{N}", [], {}, ["prompt", "context"]),
    ],
)
def test_only_what_training_filled_in_is_asked_for(template, seen, data, inputs):
    assert prompt_format_of(template, seen, **data).inputs == inputs


def test_a_template_is_filled_whole_or_refused():
    prompt_format = prompt_format_of("{question} {choices[1]} {N}", ["1 b {N}"])
    assert prompt_format.turn({"prompt": "{choices[1]}", "choices": ["a", "b"]}) == "{choices[1]} b {N}"
    assert prompt_format.turn({"question": "2", "choices[1]": "c"}) == "2 c {N}"
    with pytest.raises(UsageError, match=re.escape("also needs choices[1]")):
        prompt_format.turn({"prompt": "2", "choices": ["a"]})
    with pytest.raises(UsageError, match="empty"):
        prompt_format.turn({"prompt": " ", "choices": ["a", "b"]})


def test_a_card_hides_passwords_and_folders_but_alters_no_prompt():
    sources = {"source": "https://me:hunter22@example.org/rows.csv", "held_out_source": ["/home/me/test.csv"]}
    info = record("/no_think", template="/a/b {prompt}", **sources)
    card = model_card(info, "a/b", "merged", PromptFormat("/no_think"), "", None, None)
    assert "hunter22" not in card and "data.held_out_source = ['test.csv']" in card
    assert "data.system = '/no_think'" in card and "data.template = '/a/b {prompt}'" in card


def as_ollama_renders(text, turns):
    """For the few actions of Go's templates that the Modelfile uses."""
    assert all(character.isprintable() or character in "\n\t" for character in text)  # it drops the others
    found = dict(re.findall(r'(?ms)^(TEMPLATE|SYSTEM) """(.*?)"""$', text))
    template = re.sub(r"(?s)^{{ if \.System }}.*?{{ else }}(.*){{ end }}$", r"\1", found["TEMPLATE"])
    head, user, assistant, tail = re.split(r'{{ range .*?"user" }}|{{ else if .*? }}|{{ end }}{{ end }}', template)

    def render(piece, content=None):
        values = {"$.System": found.get("SYSTEM"), ".Content": content}
        return re.sub(r"(?s){{(.*?)}}", lambda m: values.get(m[1].strip()) or chr(int(m[1][4:-2], 16)), piece)

    middle = [render(user if turn["role"] == "user" else assistant, turn["content"]) for turn in turns]
    return render(head) + "".join(middle) + render(tail)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return ChatFormat.load(tiny.tokenizer(tmp_path_factory.mktemp("tokenizer")))


@given(system=TEXT, example=st.none() | st.tuples(TEXT, TEXT), around=st.lists(TEXT, min_size=2, max_size=3))
def test_the_modelfile_renders_a_conversation_as_chat_does(chat, system, example, around):
    prompt_format = PromptFormat(system, example, "{prompt}".join(around))
    text = modelfile("m.gguf", GRPO, chat, prompt_format)
    turns = [{"role": role, "content": str(i)} for i, role in enumerate(["user", "assistant", "user"])]
    filled = [
        t | {"content": prompt_format.turn({"prompt": t["content"]})} if t["role"] == "user" else t for t in turns
    ]
    for count in (1, 3):
        assert as_ollama_renders(text, turns[:count]) == chat.render(prompt_format.messages(filled[:count]))


def test_the_modelfile_decodes_as_training_did(chat):
    text = modelfile("m.gguf", GRPO.replace(stop=["</answer>", "\n\n", '"""']), chat, PromptFormat())
    assert re.findall(r'(?s)PARAMETER stop """(.*?)"""\n', text) == ["<|im_end|>", "</answer>", "\n\n"]
    assert "cannot spell the stop string" in text and "\nSYSTEM" not in text
    for setting in ("temperature 0", "repeat_penalty 1", "num_predict 8", "num_ctx 5008"):
        assert f"PARAMETER {setting}\n" in text


def test_the_modelfile_leaves_a_template_with_other_columns_to_the_user(chat):
    text = modelfile("m.gguf", GRPO, chat, PromptFormat(template="{context} {prompt}", columns=["context"]))
    turns = [{"role": "user", "content": "page 3: why?"}]
    assert as_ollama_renders(text, turns) == chat.render(turns)


@pytest.mark.parametrize(("wrap", "start"), [(None, "<s><|im_start|>"), ("<s> $A", "<|im_start|>")])
def test_the_modelfile_leaves_out_only_a_bos_that_ollama_adds(tmp_path, wrap, start):
    chat = ChatFormat.load(tiny.tokenizer(tmp_path / "model", "{{ bos_token }}" + tiny.CHATML, wrap=wrap))
    assert f'TEMPLATE """{start}system' in modelfile("m.gguf", GRPO, chat, PromptFormat("Be brief."))


def test_a_runs_context_is_asked_for_and_placed_as_in_training():
    found = prompt_format_of(None, ["1"], context=["passage", "aspect"])
    assert found.inputs == ["prompt", "passage", "aspect"]
    assert found.turn({"prompt": "Who?", "passage": "Mo rang.", "aspect": "time"}) == "Mo rang.\n\nWho?\n\naspect: time"
