"""Every family, against plain transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import kit
from kit.commands.loaded_model import load_base_of
from kit.core.protocols import SamplingParams
from kit.rollouts.collector import sample_all
from kit.runs.folder import RunFolder
from tests import formulas
from tests.support import families, tiny
from tests.support.families import PROMPTS
from tests.support.marks import slow_but


@pytest.fixture(autouse=True)
def exports_in_this_process(monkeypatch, no_charts):
    monkeypatch.setattr("kit.commands.export.Worker", lambda module: families.Exporter())


def train(model, changes=None, **options):
    recipe = families.recipe(model).replace(changes or {})
    return kit.train(recipe, "run", check=False, **options), recipe


def assert_exports_reload(run):
    exports = [kit.export(run, format, format=format) for format in ("adapter", "merged")]
    of_adapter, of_merged = families.export_errors("model", run.path / "adapter", *exports)
    assert of_adapter < 1e-4 and of_merged < 0.25


@pytest.mark.parametrize("name", slow_but(families.FAMILIES, "qwen2", "qwen3_moe", "gemma3"))
def test_a_family_trains_samples_and_exports_as_plain_transformers_would(name, tmp_path):
    run, recipe = train(families.build(tmp_path / "model", name))
    model = load_base_of(RunFolder(run.path), recipe)
    model.policy.save(Path("initial"))
    assert formulas.replay(run, recipe, "initial")[0] < 2e-3

    model.policy.load(run.path / "adapter")
    plain, _ = formulas.start(recipe, run.path / "adapter")
    prompts = [prompt for prompt in PROMPTS for _ in range(3)]
    samples = sample_all(model.sampler, prompts, SamplingParams(12), 0)
    expected = formulas.of_ids(recipe, run.path / "adapter", prompts, [sample.ids for sample in samples])
    assert [value for sample in samples for value in sample.log_probs] == pytest.approx(expected, abs=2e-4)
    for prompt, sample in zip(PROMPTS, sample_all(model.sampler, prompts, SamplingParams(12, 0), 0)[::3], strict=True):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 12, "do_sample": False, "suppress_tokens": model.policy.banned_ids or None}
        greedy = plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        assert sample.ids == greedy[0, len(prompt) :].tolist()

    assert_exports_reload(run)
    assert isinstance(model.policy.tokenizer, transformers.PreTrainedTokenizerBase)
    assert (model.policy.processor is not None) == (name in families.WITH_VISION)
    if model.policy.processor:
        assert all(type(transformers.AutoProcessor.from_pretrained(out)) is type(model.policy.processor)
                   for out in ("adapter", "merged"))  # fmt: skip
        assert "AutoModelForImageTextToText.from_pretrained" in Path("merged/README.md").read_text()


@pytest.mark.slow
def test_shared_experts_beside_stacked_ones_keep_their_rank_through_an_export(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hidden_layers": 3}
    run, _ = train(tiny.decoder(tmp_path / "model", "qwen2_moe", shared_expert_intermediate_size=32, **sizes))
    assert not json.loads((run.path / "adapter/adapter_config.json").read_text())["rank_pattern"]
    assert_exports_reload(run)


@pytest.mark.slow
def test_full_tuning_leaves_the_vision_tower_as_it_was(tmp_path):
    run, _ = train(families.build(tmp_path / "model", "idefics3"), {"model.lora": None, "grpo.weight_decay": 0.1})
    kit.export(run, "merged", format="merged")
    before, after = (load_file(folder / "model.safetensors") for folder in (Path("model"), run.path / "model"))
    changed = {name for name, weight in before.items() if not torch.equal(weight.float(), after[name])}
    assert changed == {name for name in before if name.startswith(("model.text_model.", "lm_head."))}
    assert transformers.AutoProcessor.from_pretrained("merged").image_seq_len == 4


@pytest.mark.slow
def test_a_multimodal_model_in_4_bits_and_without_its_processor(tmp_path):
    model = families.build(tmp_path / "model", "qwen3_vl")
    Path(model, "processor_config.json").unlink()
    run, recipe = train(model, {"model.bits": 4})
    policy = load_base_of(RunFolder(run.path), recipe).policy
    network = policy.model
    assert policy.processor is None and (kit.export(run, "adapter") / "tokenizer.json").exists()
    quantised = [name for name, layer in network.named_modules() if hasattr(layer, "quant_state")]
    assert len(quantised) == 14 and all(".language_model." in name for name in quantised)
    assert all(line["grad_norm"] > 0 for line in run.metrics)


def as_first_released(model, grpo, setup, device, earlier):
    """On a CPU: the class for language models, Unsloth's own names, and nothing frozen in full tuning."""
    from unsloth import FastLanguageModel

    network = transformers.AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32)
    if model.lora:
        targets = model.lora.targets and list(model.lora.targets)
        network = FastLanguageModel.get_peft_model(network, model.lora.rank, targets, model.lora.alpha)
    return network, transformers.AutoTokenizer.from_pretrained(model.name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), [
    ("lfm2", {}),  # fewer layers than now
    ("gemma3", {}),  # the tower's too
    ("qwen3_5", {}),  # without the tower, so under other names
    ("qwen3_moe", {}),  # its experts at twice the rank
    ("gemma3", {"model.lora": None}),
    ("qwen3_5", {"model.lora": None}),
])  # fmt: skip
def test_a_run_of_the_first_release_keeps_its_layers(name, changes, tmp_path, monkeypatch):
    from kit.backends.plain import Transformers, UnslothCpu

    model = families.build(tmp_path / "model", name)
    changes = changes | {"grpo.optim": "adamw_torch", "grpo.learning_rate": 0.01, "data.held_out": 2}
    if name == "qwen3_moe":
        changes["model.lora.targets"] = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    with monkeypatch.context() as patch:
        for backend in (Transformers, UnslothCpu):
            patch.setattr(backend, "_load_model", staticmethod(as_first_released))
        run, _ = train(model, changes | {"grpo.steps": 1}, resume=True)
    began = load_file(next(RunFolder("run").final_weights.glob("*.safetensors")))
    began = {key: weight.clone() for key, weight in began.items()}

    run, _ = train(model, changes, resume=True)
    ended = load_file(next(RunFolder("run").final_weights.glob("*.safetensors")))
    assert {key: weight.shape for key, weight in began.items()} == {key: weight.shape for key, weight in ended.items()}
    assert len(run.metrics) == 2 and any(not torch.equal(began[key], ended[key]) for key in began)
    assert kit.evaluate(run).as_json()["n"] == 2
    assert (kit.export(run, "merged", format="merged") / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "targets", "adapted"), [
    ("phi3", ["q_proj"], {"qkv_proj"}),
    ("lfm2", ["in_proj", "w2"], {"in_proj", "w2"}),
    ("gemma3", ["q_proj"], {"q_proj"}),
])  # fmt: skip
def test_targets_name_layers_of_the_language_model(name, targets, adapted, tmp_path):
    run, _ = train(families.build(tmp_path / "model", name), {"model.lora.targets": targets, "grpo.steps": 1})
    names = load_file(run.path / "adapter/adapter_model.safetensors")
    assert {key.split(".")[-3] for key in names} == adapted and not any("vision" in key for key in names)


@pytest.mark.parametrize(("targets", "message"), [
    (["q_proj", "o_porj"], "has 'o_porj'.*Did you mean 'o_proj'"),
    (["q_proj", "fc1"], "has 'fc1'"),  # only the tower has one
    (["lm_head"], "only embeddings"),
])  # fmt: skip
def test_a_target_that_matches_nothing_is_an_error(targets, message, tmp_path):
    with pytest.raises(kit.KitError, match=message):
        train(families.build(tmp_path / "model", "idefics3"), {"model.lora.targets": targets})
