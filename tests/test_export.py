import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.backends import export_worker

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
    """Do the worker's tasks here, which saves starting it and lets a test stand in for one."""

    class Direct:
        def __init__(self, module):
            self.close = lambda: None

        def call(self, function, **arguments):
            return getattr(export_worker, function)(**arguments)

    monkeypatch.setattr("kit.workflow.exporting.Worker", Direct)


def test_plain_transformers_and_peft_load_the_exports_and_agree_with_chat(cli, trained, model):
    from kit.data.chat import ChatFormat

    for format in ("adapter", "merged"):
        assert cli("export", trained.path, "--format", format, "--out", format).code == 0
        card = Path(format, "README.md").read_text()
        assert "grpo.steps = 6" in card and "low_tokens" in card and "held-out prompts" in card and model not in card
    done = subprocess.run([sys.executable, "-I", "-c", PLAIN], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(cli("chat", trained.path, "--prompt", "5 + 1", "--base", "--json").out)
    assert answer["text"] == ChatFormat.load(model).decode(json.loads(done.stdout)) != answer["base"]
    assert cli("export", trained.path, "--out", "merged").code == 2


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "changes"), [("t5", {}), ("bart", {"model.lora": None}), ("model", {"model.bits": 4})]
)
def test_other_runs_merge_and_their_cards_code_runs(recipe, request, in_process, monkeypatch, kind, changes):
    from safetensors.torch import load_file

    run = kit.train(recipe.replace({"model.name": request.getfixturevalue(kind)} | changes), "run", check=False)
    monkeypatch.chdir(kit.export(run, "out", format="merged"))
    assert {value.element_size() for value in load_file("model.safetensors").values()} == {2}
    scope = {}
    exec(re.search(r"(?s)```python\n(.*?)```", Path("README.md").read_text())[1], scope)
    assert "quantization_config" not in scope["model"].config.to_dict()


def test_a_merge_that_lost_the_adapter_is_caught(trained, in_process, monkeypatch):
    monkeypatch.setattr("kit.backends.merging._updates", lambda adapter: {})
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
    assert modelfile.startswith('FROM ./model.q5_k_m.gguf\nTEMPLATE """<|im_start|>system\n{{ .System }}<|im_end|>')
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
        api().upload_folder.assert_called_once_with(repo_id="me/mine", folder_path=out)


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
    import io

    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n\n1\n"))
    first, second = map(json.loads, cli("chat", trained.path, "--json").out.splitlines())
    assert first["text"] == kit.chat(trained, "1").text != second["text"]


@pytest.mark.parametrize(("wrap", "start"), [(None, "<s><|im_start|>"), ("<s> $A", "<|im_start|>")])
def test_the_modelfile_leaves_out_only_a_bos_that_ollama_adds(tmp_path, wrap, start):
    from kit.data.chat import ChatFormat
    from kit.report.handover import modelfile
    from tests import tiny

    chat = ChatFormat.load(tiny.tokenizer(tmp_path / "model", "{{ bos_token }}" + tiny.CHATML, wrap=wrap))
    text = modelfile("m.gguf", {"system_prompt": 'Say """hi"', "recipe": {"grpo": {"max_new_tokens": 8}}}, chat)
    assert f'TEMPLATE """{start}system' in text and 'SYSTEM """Say " ""hi" """' in text
