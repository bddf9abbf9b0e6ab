"""Exports in the real libraries: where they stop, how their cards prompt, and trained embeddings."""

import json
import re
from pathlib import Path

import peft
import pytest
import transformers

import kit
from kit.backends.sampling.in_process import InProcessSampler
from tests.integration.test_agents import ask
from tests.integration.test_export import in_process, run_the_card  # noqa: F401
from tests.support import exports, families, tiny
from tests.support.marks import slow_but

pytestmark = pytest.mark.usefixtures("in_process")
QUESTION = [{"role": "user", "content": "5 + 1"}]


def wanting(ids, start):
    """Makes a model write these tokens after a prompt of this length, unless its generation config forces another."""

    def nudge(so_far, scores):
        scores[:, ids[so_far.shape[1] - start]] += 100
        return scores

    return {"logits_processor": transformers.LogitsProcessorList([nudge]), "max_new_tokens": len(ids)}


def test_exports_stop_where_training_did_on_a_base_that_would_not(recipe, model, capfd):
    base = exports.never_stopping(model)
    run = kit.train(recipe.replace({"model.name": base, "grpo.stop": ["</a>", "\n\n"]}), "run", check=False)
    adapter, merged = (kit.export(run, format, format=format) for format in ("adapter", "merged"))
    assert capfd.readouterr().err.count("does not stop at <|im_end|> or <|call|>") == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    start = inputs["input_ids"].shape[1]
    assert tokenizer.eos_token == "<|im_end|>"

    def written(model, text):
        return tokenizer.decode(model.generate(**inputs, **wanting(tokenizer.encode(text), start))[0, start:])

    piped = transformers.pipeline("text-generation", str(merged), dtype="float32")
    carded = run_the_card(adapter)[0]["model"]
    for loaded in (transformers.AutoModelForCausalLM.from_pretrained(merged), carded):
        for text, end in [("a<|im_end|>", ""), ("a<|call|>", ""), ("a</a>", "<|im_end|>"), ("\na\n\n", "<|im_end|>")]:
            assert written(loaded, text + "more") == text + end
    for pipeline in (piped, transformers.pipeline("text-generation", carded, tokenizer=tokenizer)):
        reply = pipeline(QUESTION, **wanting(tokenizer.encode("a</a>more"), start))[0]["generated_text"][-1]
        assert reply["content"] == "a</a>"
        assert (pipeline.generation_config.do_sample, pipeline.generation_config.repetition_penalty) == (False, 1)

    # The limit that the card states. Once a library lifts it, the card should stop saying so.
    plain = transformers.AutoModelForCausalLM.from_pretrained
    bare = peft.AutoPeftModelForCausalLM.from_pretrained(adapter), peft.PeftModel.from_pretrained(plain(base), adapter)
    assert [each.generation_config.eos_token_id for each in (*bare, plain(adapter))] == [0, 0, 0]


@pytest.mark.parametrize(
    ("is_tied", "bits", "targets"), slow_but(exports.EMBEDDING_CASES, *exports.EMBEDDING_CASES[:2])
)
def test_trained_embeddings_are_merged(recipe, is_tied, bits, targets):
    base = tiny.decoder(Path("base").resolve(), tie_word_embeddings=is_tied)
    if bits == 4:  # in several files, to one of which an untied head is added
        transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained("shards", max_shard_size="60KB")
        base = tiny.tokenizer(Path("shards").resolve())
    changes = {"model.name": base, "model.bits": bits, "model.lora.targets": ["q_proj", *targets]}
    run = kit.train(recipe.replace(changes), "run", check=False)
    merged = kit.export(run, "merged", format="merged")
    assert exports.merge_error(merged, base, "run/adapter") < 0.05
    assert not json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    replies = tiny.lines(run, "replies/after")
    assert kit.chat(run, replies[0]["prompt"][-1]["content"]).text == replies[0]["text"]


@pytest.mark.slow
def test_a_multimodal_models_tied_embedding_is_merged_under_its_stored_name(tmp_path):
    recipe = families.recipe(families.build(tmp_path / "model", "gemma3"))
    run = kit.train(recipe.replace({"model.lora.targets": ["q_proj", "embed_tokens"]}), "run", check=False)
    outs = [kit.export(run, format, format=format) for format in ("adapter", "merged")]
    assert families.export_errors("model", run.path / "adapter", *outs)[1] < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoders_embeddings_are_merged(recipe, request, kind):
    changes = {"model.name": request.getfixturevalue(kind), "model.lora.targets": ["embed_tokens"]}
    run = kit.train(recipe.replace(changes), "run", check=False)
    adapter, merged = (run_the_card(kit.export(run, format, format=format))[0] for format in ("adapter", "merged"))

    def logits(model):
        return model(**merged["inputs"], decoder_input_ids=merged["inputs"]["input_ids"]).logits

    trained = logits(adapter["model"])
    with adapter["model"].disable_adapter():
        assert (logits(merged["model"]) - trained).norm() < 0.25 * (logits(adapter["model"]) - trained).norm()


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": PARAMETERS}}]


def agent(base_url, api_key, messages):
    return len(ask(base_url, api_key, messages, tools=TOOLS)["content"] or "")


def shouting(row):
    return row | {"question": row["question"].upper()}


def with_choices(i):
    return {"question": f" Which {i}? ", "choices": ["red ", "blue", "green"], "answer": "ABC"[i % 3]}


def with_context(i):
    return {"question": f"Why {i}?", "passage": [" One. ", "Two. " * 9], "aspect": "time" * (i % 2), "title": "Why"}


def begun(i):
    return {"question": [{"role": "user", "content": f"Q{i}"}, {"role": "assistant", "content": "It is "}][: 1 + i % 2]}


class Game:
    def reset(self):
        return "Say 1.\n"

    def step(self, reply):
        return None


GAME = {"environment": Game, "data.system": "Be brief."}
CONTEXT = {"data.context": ["passage", "aspect"], "data.system": "Be brief."}
SHORT = {"data.shorten": True, "grpo.max_prompt_tokens": 110}
PROMPTS = {
    "context": (with_context, CONTEXT),
    "context, template, shorten": (with_context, CONTEXT | SHORT | {"data.template": "{title}: {question}!"}),
    "choices, example": (with_choices, {"data.example": ("Q", "A")}),
    "choices, shorten": (
        lambda i: with_choices(i) | {"question": f"{i} " + "long " * 30},
        SHORT | {"grpo.max_prompt_tokens": 150},
    ),
    "continue_reply": (begun, {"data.continue_reply": True, "data.prompt": "question"}),
    "tools": (lambda i: {"question": f"Q{i}"}, {"tools": [add]}),
    "a row's tools": (lambda i: {"question": f"Q{i}", "tools": TOOLS}, {}),
    "agent": (lambda i: {"question": f"Q{i}"}, {"agent": agent, "data.system": "Be brief."}),
    "game, null": (
        lambda i: {"question": f"Q{i}", "title": [0, None][i]},
        GAME | {"data.template": "{title}: {question}!"},
    ),
    "game, no question": (lambda i: {"question": "", "seed": i}, GAME),
    "map": (lambda i: {"question": f"why {i}"}, {"data.map": shouting}),
}


@pytest.mark.parametrize("name", slow_but(PROMPTS, "context, template, shorten", "continue_reply", "agent"))
def test_the_cards_code_makes_the_tokens_that_training_sampled_from(recipe, monkeypatch, name):
    (row_of, changes), asked, generate = PROMPTS[name], [], InProcessSampler.generate
    monkeypatch.setattr(InProcessSampler, "generate", lambda *given: asked.append(given[1]) or generate(*given))
    rows = [row_of(i) | {"tied": False} for i in range(2)]
    small = {"grpo.steps": 1, "grpo.prompts_per_step": 2, "grpo.group_size": 2, "grpo.max_prompt_tokens": 800}
    run = kit.train(recipe.replace(small | {"data": kit.Data(rows, held_out=0)}).replace(changes), "run", check=False)
    out, made = kit.export(run, "out"), set()
    for row in map(changes.get("data.map", dict), rows):
        question, blanks = row["question"], {"columns": row} if row.keys() & {"passage", "title"} else {}
        if name == "continue_reply":
            question, blanks = question[0]["content"], {"begun": "".join(turn["content"] for turn in question[1:])}
        blanks |= {"choices": row["choices"]} if "choices" in row else {}
        blanks |= {"observation": Game().reset()} if "environment" in changes else {}
        blanks |= {"tools": TOOLS} if name in ("agent", "a row's tools") else {}
        scope, printed = run_the_card(out, question, blanks)
        made.add(tuple(scope["inputs"]["input_ids"][0].tolist()))
        assert printed.startswith(blanks.get("begun", ""))
    assert made == {tuple(request.token_ids) for request in asked}
    if "shorten" in name:
        assert max(map(len, made)) == changes["grpo.max_prompt_tokens"]
    card = (out / "README.md").read_text()
    assert ("need the recipe's code" in card) == ("kit data RECIPE" in card) == (name == "map")
    assert not re.search(r"(?i)why [01]|Q[01]", card)  # no row is published
