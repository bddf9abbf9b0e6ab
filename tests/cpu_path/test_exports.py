"""Exports in the real libraries: where they stop, and trained embeddings."""

import json
from pathlib import Path

import peft
import pytest
import transformers

import kit
from tests.integration.test_export import in_process, run_the_card  # noqa: F401
from tests.support import exports, tiny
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


@pytest.mark.parametrize("kind", slow_but(["t5", "bart"], "t5"))
def test_an_encoder_decoders_embeddings_are_merged(recipe, request, kind):
    changes = {"model.name": request.getfixturevalue(kind), "model.lora.targets": ["embed_tokens"]}
    run = kit.train(recipe.replace(changes), "run", check=False)
    adapter, merged = (run_the_card(kit.export(run, format, format=format))[0] for format in ("adapter", "merged"))

    def logits(model):
        return model(**merged["inputs"], decoder_input_ids=merged["inputs"]["input_ids"]).logits

    trained = logits(adapter["model"])
    with adapter["model"].disable_adapter():
        assert (logits(merged["model"]) - trained).norm() < 0.25 * (logits(adapter["model"]) - trained).norm()
