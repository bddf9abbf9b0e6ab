import pytest

from kit.data.chat import ChatFormat
from tests import tiny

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
