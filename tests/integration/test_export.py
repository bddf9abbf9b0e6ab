import contextlib
import dataclasses
import functools
import io
import json
import os
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.backends.export import export_worker
from kit.rendering.chat_format import ChatFormat
from kit.runs.folder import RunFolder
from tests.support import tiny
from tests.support.workers import InProcess

PLAIN = """
import sys, peft, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
system = open("merged/system_prompt.txt").read()
messages = [{"role": "system", "content": system}, {"role": "user", "content": "5 + 1"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
load = lambda kind, name: kind.from_pretrained(name, dtype=torch.float32)
adapter, merged = load(peft.AutoPeftModelForCausalLM, "adapter"), load(transformers.AutoModelForCausalLM, "merged")
trained, found = adapter(**inputs).logits, merged(**inputs).logits
with adapter.disable_adapter():
    assert (found - trained).norm() < 0.05 * (found - adapter(**inputs).logits).norm()
assert "kit" not in sys.modules and "unsloth" not in sys.modules
print(adapter.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1]:].tolist())
"""


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("kit.commands.export.Worker", InProcess)


def test_plain_transformers_and_peft_load_the_exports_and_agree_with_chat(cli, trained, model):
    for format in ("adapter", "merged"):
        assert cli("export", trained.path, "--format", format, "--out", format).code == 0
        card = Path(format, "README.md").read_text()
        assert "grpo.steps = 6" in card and "low_tokens" in card and "held-out prompts" in card and model not in card
    done = subprocess.run([sys.executable, "-I", "-c", PLAIN], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(cli("chat", trained.path, "--prompt", "5 + 1", "--base", "--json").out)
    assert answer["text"] == ChatFormat.load(model).decode(json.loads(done.stdout)) != answer["base"]
    assert cli("export", trained.path, "--out", "merged").code == 2


AWKWARD = 'Say "it\'s" {x} {{y}} ```\\n``` \\boxed{N} """\n\\'
# It shows its arguments, opens a tag for the model, and has no system role.
STRICT = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ mood }}{{ strftime_now('%M%S') }}"
    + tiny.CHATML
    + "{% if add_generation_prompt %}<think>{% endif %}"
)
FRAMED = {
    "data.source": [
        {"question": row["prompt"], "context": f"page {i}", "choices": ["a", "b"], "tied": False}
        for i, row in enumerate(tiny.ROWS)
    ],
    "data.template": AWKWARD + " {context}: {question} ({choices[1]})",
    "data.system": AWKWARD + "!",
    "data.example": (AWKWARD + "?", AWKWARD + "."),
    "grpo.max_prompt_tokens": 400,
}


def run_the_card(folder, question="5 + 1", blanks=None, **columns):
    """The card's code as a user would run it, with only its blanks filled in."""
    code = re.search(r"(?s)```python\n(.*?)```", Path(folder, "README.md").read_text())[1]
    code = code.replace('folder = "."', f"folder = {str(folder)!r}")
    code = code.replace('question = "..."', f"question = {question!r}")
    for name, value in columns.items():
        code = code.replace(f'"{name}": "..."', f"{name!r}: {value!r}")
    for name, value in (blanks or {}).items():
        code, count = re.subn(rf"(?m)^{name} = .*", lambda _: f"{name} = {value!r}", code, count=1)  # noqa: B023
        assert count, name
    scope, printed = {}, io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec(code, scope)
    return scope, printed.getvalue().removesuffix("\n")


def with_habits(source):
    """A copy of the model whose generation_config.json asks for much that training never did."""
    folder = Path(shutil.copytree(source, "base")).resolve()
    habits = {"do_sample": True, "temperature": 5.0, "num_beams": 3, "repetition_penalty": 9.0, "eos_token_id": 0}
    habits |= {
        "min_length": 500,
        "no_repeat_ngram_size": 1,
        "forced_eos_token_id": 2,
        "suppress_tokens": [*range(5, 99)],
    }
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | habits | {"_from_model_config": False}))
    return str(folder)


@pytest.mark.torch
@pytest.mark.usefixtures("no_charts", "in_process")
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("model", {}),
        ("model", {"model.chat_template": STRICT, "grpo.chat_template_kwargs": {"mood": AWKWARD}}),
        (
            "model",
            {"grpo.repetition_penalty": 1.5, "grpo.stop": [*string.ascii_letters, *string.digits, "\\", '"', "```"]},
        ),
        ("t5", {}),
        ("bart", {"model.lora": None}),
    ],
)
def test_the_cards_code_prompts_as_training_did_and_replies_as_chat_does(cli, recipe, request, kind, changes):
    base = with_habits(request.getfixturevalue(kind))
    run = kit.train(recipe.replace(FRAMED | {"model.name": base} | changes), "run", check=False)
    held_out, recorded = tiny.lines(run, "held_out")[0], tiny.lines(run, "replies/after")[0]["text"]
    awkward = {"question": AWKWARD + "{context}", "context": "{question}" + AWKWARD, "choices": ["", AWKWARD]}
    answer = json.loads(cli("chat", "run", "--prompt", json.dumps(awkward), "--json").out)["text"]
    assert kit.chat(run, held_out | {"prompt": None}).text == recorded
    chat = ChatFormat.load(base, None, changes.get("grpo.chat_template_kwargs"), changes.get("model.chat_template"))
    chat = dataclasses.replace(chat, now=RunFolder("run").info().template_time)
    for format in ["merged"] if "model.lora" in changes else ["adapter", "merged"]:
        out = kit.export(run, format, format=format)
        for row, expected in [(awkward, answer), (held_out, recorded)]:
            columns = {"context": row["context"], "choices[1]": row["choices"][1]}
            scope, printed = run_the_card(out, row["question"], **columns)
            assert printed == expected
        assert scope["inputs"]["input_ids"].tolist() == [chat.encode(held_out["prompt"])]
    if stops := changes.get("grpo.stop"):
        assert printed.endswith(tuple(stops)) and len(scope["output"]) < 8
    refused = cli("chat", "run", "--prompt", "5 + 1")
    assert refused.code == 2 and "also needs context, choices[1]" in refused.err


@pytest.mark.torch
@pytest.mark.usefixtures("no_charts", "in_process")
def test_a_4_bit_run_keeps_its_base_as_an_adapter_and_merges_into_16_bits(recipe):
    from safetensors.torch import load_file

    run = kit.train(recipe.replace({"model.bits": 4}), "run", check=False)
    scope, printed = run_the_card(kit.export(run, "adapter"))
    assert scope["model"].is_loaded_in_4bit and printed == kit.chat(run, "5 + 1").text
    scope, _ = run_the_card(kit.export(run, "merged", format="merged"))
    assert {value.element_size() for value in load_file("merged/model.safetensors").values()} == {2}
    assert "quantization_config" not in scope["model"].config.to_dict()


@pytest.mark.torch
@pytest.mark.usefixtures("no_charts", "in_process")
def test_saved_weights_hold_the_stop_tokens_and_the_template_and_follow_the_umask(recipe, model, request, monkeypatch):
    monkeypatch.setenv("EOS_TOKEN", "<|im_end|>")  # it is named like a key
    request.addfinalizer(functools.partial(os.umask, os.umask(0o027)))
    changes = {"model.name": with_habits(model), "data.system": "End with <|im_end|>", "grpo.steps": 2}
    run = kit.train(recipe.replace(changes), "run", check=False)
    exports = [kit.export(run, format, format=format) for format in ("adapter", "merged")]
    for folder in [Path("run/adapter"), *exports]:
        generation = json.loads((folder / "generation_config.json").read_text())
        assert generation == {"bos_token_id": 3, "pad_token_id": 2, "eos_token_id": [2, 0], "do_sample": False}
        assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o640}
    for folder in exports:
        assert (folder / "chat_template.jinja").read_text() == tiny.CHATML
        assert (folder / "system_prompt.txt").read_text() == "End with <|im_end|>"
        assert "redacted" not in (folder / "README.md").read_text()


@pytest.mark.torch
def test_a_run_of_the_release_exports_and_what_it_redacted_is_said(cli, in_process):
    fixture = Path(__file__).parents[1] / "fixtures/run-format-1-stopped"
    shutil.copytree(fixture / "run", "run")
    shutil.copytree(fixture / "model", "fixtures/tiny-llama")
    for format in ("adapter", "merged"):
        result = cli("export", "run", "--checkpoint", "last", "--format", format, "--out", format)
        assert result.code == 0 and "Warning" not in result.err
        assert run_the_card(format)[1] == kit.chat("run", "5 + 1", checkpoint="last").text
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace("<|im_end|>", "[redacted]"))
    assert "hold [redacted]" in cli("export", "run", "--checkpoint", "last", "--out", "out").err
    assert "**Warning.**" in Path("out/README.md").read_text()


def test_a_merge_that_lost_the_adapter_is_caught(trained, in_process, monkeypatch):
    monkeypatch.setattr("kit.backends.export.lora_deltas.LoraDeltas.of", lambda updates, name: 0)
    with pytest.raises(kit.KitError, match="no nearer"):
        kit.export(trained, "out", format="merged")
    assert not list(Path().glob("out*"))


def test_a_run_on_a_4_bit_mirror_merges_into_the_unquantised_repository(trained, model, in_process, monkeypatch):
    shutil.copytree(trained.path, "run")
    info = json.loads(Path("run/run.json").read_text()) | {"loaded_repository": "unsloth/phi-4-unsloth-bnb-4bit"}
    Path("run/run.json").write_text(json.dumps(info))
    shutil.copytree(model, "unsloth/phi-4")
    assert 'base_model: "unsloth/phi-4"' in (kit.export("run", "out", format="merged") / "README.md").read_text()


def test_gguf_up_to_the_converter(trained, in_process, monkeypatch):
    import inspect

    monkeypatch.setattr(os, "environ", dict(os.environ))
    llama_cpp, calls = export_worker._llama_cpp(may_install=False), {}

    def stand_in(function, result):
        def called(*arguments, **options):
            calls[function.__name__] = inspect.signature(function).bind(*arguments, **options).arguments
            return result(calls[function.__name__])

        monkeypatch.setattr(llama_cpp, function.__name__, called)

    stand_in(llama_cpp.convert_to_gguf, lambda given: ([str(Path(given["input_folder"], "model.safetensors"))], False))
    stand_in(llama_cpp.quantize_gguf, lambda given: shutil.copyfile(given["input_gguf"], given["output_gguf"]))
    with pytest.raises(kit.KitError, match="--install-llama-cpp"):
        kit.export(trained, "out", format="gguf", llama_cpp="llama.cpp")
    Path("llama.cpp/build/bin").mkdir(parents=True)
    for name in ("convert_hf_to_gguf.py", "build/bin/llama-quantize"):
        Path("llama.cpp", name).touch()
    out = kit.export(trained, "out", format="gguf", llama_cpp="llama.cpp", quantization="Q5_K_M")
    assert calls["quantize_gguf"]["quant_type"] == "q5_k_m" and os.environ["UNSLOTH_AUTO_INSTALL"] == "0"
    assert {"model.q5_k_m.gguf", "tokenizer.json", "README.md", "system_prompt.txt"} <= {
        path.name for path in out.iterdir()
    }
    modelfile = (out / "Modelfile").read_text()
    assert modelfile.startswith('FROM ./model.q5_k_m.gguf\nTEMPLATE """<|im_start|>system\n{{ $.System }}<|im_end|>')
    assert 'SYSTEM """Be brief."""' in modelfile and 'PARAMETER stop """<|im_end|>"""' in modelfile


@pytest.mark.parametrize(("exists_in_public", "public"), [(False, False), (False, True), (True, False)])
def test_pushing_is_private_unless_asked(trained, in_process, monkeypatch, exists_in_public, public):
    from unittest import mock

    import huggingface_hub

    api = mock.create_autospec(huggingface_hub.HfApi)
    api().create_repo.return_value.repo_id = "me/mine"
    api().repo_info.return_value.private = not (public or exists_in_public)
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    if exists_in_public:
        with pytest.raises(kit.KitError, match="is public"):
            kit.export(trained, "out", push="mine")
        api().upload_folder.assert_not_called()
    else:
        out = kit.export(trained, "out", push="mine", public=public)
        api().create_repo.assert_called_with("mine", private=not public, exist_ok=True)
        api().upload_folder.assert_called_once_with(repo_id="me/mine", folder_path=out, ignore_patterns="*.partial/*")


def test_reading_a_run_executes_none_of_it(cli, trained, in_process):
    shutil.copytree(trained.path, "run")
    Path("run/recipe.py").write_text("open('executed', 'w')")
    commands = [["report"], ["compare"], ["chat", "--prompt", "hi"], ["export", "--out", "out"]]
    assert [cli(name, "run", *rest).code for name, *rest in commands] == [0] * 4
    info = json.loads(Path("run/run.json").read_text())
    info["recipe"]["model"]["trust_remote_code"] = True
    Path("run/run.json").write_text(json.dumps(info))
    assert "--trust-remote-code" in cli("chat", "run", "--prompt", "hi").err
    assert not Path("executed").exists()


def test_chat_keeps_a_conversation(cli, trained, monkeypatch):
    from kit.backends.sampling.in_process import InProcessSampler

    generate, asked = InProcessSampler.generate, []
    monkeypatch.setattr(InProcessSampler, "generate", lambda *given: asked.append(given[1]) or generate(*given))
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n\n1\n"))
    first, _ = map(json.loads, cli("chat", trained.path, "--json").out.splitlines())
    assert first["text"] == kit.chat(trained, "1").text
    chat, turn = ChatFormat.load(trained.recipe.model.name), {"role": "user", "content": "1"}
    opening = [{"role": "system", "content": "Be brief."}, turn]
    longer = [*opening, {"role": "assistant", "content": first["text"]}, turn]
    assert [request.token_ids for request in asked] == [chat.encode(each) for each in (opening, longer, opening)]
