"""What Unsloth would refuse after the download, the plan refuses or reroutes before it."""

from dataclasses import replace

import pytest

import kit
from kit.planning.choice import choose_backend
from kit.planning.shapes import known_shape
from kit.support.gpu import GPUS


def choose(gpu, model_type, name="some/model", experts=1, **settings):
    shape = replace(known_shape("Qwen/Qwen2.5-0.5B-Instruct"), model_types=(model_type,), experts=experts)
    return choose_backend(kit.Model(name, **{"bits": 4} | settings), shape, GPUS[gpu])


@pytest.mark.parametrize(("model_type", "settings", "reason"), [
    ("granitemoehybrid", {}, "does not run granitemoehybrid"),
    ("nemotron_h", {"experts": 8, "bits": 16}, "Nemotron-H's experts"),
    ("llama", {"lora": kit.Lora(targets=["q_proj", "embed_tokens"])}, "embedding"),
])  # fmt: skip
def test_what_fails_under_vllm_goes_without_it(model_type, settings, reason):
    backend, why = choose("h100", model_type, **settings)
    assert backend.sampler_name == "transformers" and reason in why
    with pytest.raises(kit.KitError, match=reason):
        choose("h100", model_type, sampler="vllm", **settings)


def test_gpt_oss_in_4_bits_on_a_t4_needs_a_repository_that_unsloth_has_quantised():
    with pytest.raises(kit.KitError, match="would overflow"):
        choose("t4", "gpt_oss")
    for backend, _ in (choose("t4", "gpt_oss", "openai/gpt-oss-20b"), choose("4090", "gpt_oss")):
        assert backend.sampler_name == "transformers"


@pytest.mark.parametrize("sampler", ["auto", "vllm", "transformers"])
def test_a_repository_that_unsloth_keeps_in_16_bits_is_refused_in_4(sampler):
    with pytest.raises(kit.KitError, match=r"Set model\.bits=16"):
        choose("h100", "llama", "some/model-BF16", sampler=sampler)
    assert choose("h100", "llama", "some/model-BF16", sampler=sampler, bits=16).why_not_vllm is None


@pytest.mark.parametrize(("name", "gpu", "sampler"), [
    ("gemma-gsm8k", "t4", "transformers"), ("gemma-gsm8k", "4090", "vllm"),
    ("gpt-oss-2048", "t4", "transformers"), ("gpt-oss-2048", "h100", "transformers"),
])  # fmt: skip
def test_the_shipped_recipes_of_those_families(name, gpu, sampler):
    assert kit.plan(name, gpu=gpu).sampler == sampler
