"""A tiny model of each family, with every kind of layer that the real ones have. Only the builders import torch."""

import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tests.support import tiny

PROMPTS = [list(range(10, 40)), [7, 8, 9], list(range(90, 60, -2))]
# Far shorter than a prompt, so that a mistake about the window shows.
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_MARKERS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
GEMMA_MARKERS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
ROPE_3D = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}


class Family(NamedTuple):
    title: str
    model_type: str
    settings: dict
    """Of the language model, beside `tiny.CONFIG`."""
    vision: object = None
    """A function that makes the whole model's settings and its processor."""
    experts: int = 1


class Case(NamedTuple):
    family: str
    gpu: str
    sampler: str


def recipe(model):
    """Two steps of SGD with a KL term, which tests/formulas.py can replay."""
    changes = {"grpo.optim": "sgd", "grpo.lr_scheduler_type": "constant", "grpo.max_grad_norm": 0, "data.held_out": 0}
    changes |= {"grpo.steps": 2, "grpo.beta": 0.5, "grpo.learning_rate": 0.1, "grpo.max_new_tokens": 6}
    rows = [row | {"tied": False} for row in tiny.ROWS]
    return tiny.recipe(model).replace(changes | {"data.source": rows, "grpo.prompts_per_step": 2, "grpo.group_size": 2})


def picture(seed, size=(48, 32)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def with_images(recipe, most=1):
    """One question for all. The pictures differ in size, and in number, from none up to `most`."""
    rows = []
    for i in range(6):
        pictures = [picture(10 * i + n, (32 + 16 * (i % 2), 32)) for n in range([1, 0, most][i % 3])]
        rows.append({"prompt": "How many?", "images": pictures, "tied": False})
    changes = {"data.source": rows, "data.shuffle": False, "grpo.prompts_per_step": 3, "grpo.max_prompt_tokens": 200}
    return recipe.replace(changes | {"grpo.beta": 0.5})


def build(folder, name):
    """Save the family's tiny model in the folder, with its tokenizer or its processor."""
    family = FAMILIES[name]
    if not family.vision:
        return tiny.decoder(folder, family.model_type, **family.settings)

    import torch
    import transformers

    settings, processor = family.vision(folder)
    text = tiny.CONFIG | family.settings | {"vocab_size": len(processor.tokenizer)}
    config = transformers.AutoConfig.for_model(family.model_type, text_config=text, initializer_range=0.1, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, weight in model.named_parameters():
        if key.endswith("mm_input_projection_weight"):  # Gemma 3's starts at 0, which would hide every picture
            torch.nn.init.normal_(weight, std=0.1)
    model.generation_config.eos_token_id = [2, *range(230, 261)]
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


class Exporter(NamedTuple):
    """In place of a new export worker, which would import torch again for each export."""

    worker: object = None
    """One that has this module; without it, exports are written in this process."""

    def call(self, function, **arguments):
        return self.worker.call("export", function, arguments) if self.worker else function(**arguments)

    def close(self):
        pass


def export(function, arguments):
    return function(**arguments)


def export_errors(base, trained, adapter, merged):
    """How far the two exports' logits are from those of the run's own adapter, as shares of what it changed."""
    import peft
    import torch
    import transformers

    def opened(folder):
        has_vision = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        return kind.from_pretrained(folder, dtype=torch.float32)

    def logits(model):
        return model(input_ids=torch.tensor(PROMPTS[:1])).logits.detach()

    untrained = opened(base)
    before, expected = logits(untrained), logits(peft.PeftModel.from_pretrained(untrained, trained))
    exported = (peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32), opened(merged))
    of_adapter, of_merged, change = ((x - expected).norm(dim=-1)[0] for x in (*map(logits, exported), before))
    # The merge's rounding can send a token at a near-tie to another expert, so one token is left out there.
    kept = of_merged.argsort()[: -1 if hasattr(untrained.config, "num_experts_per_tok") else None]
    return [float(of_adapter.norm() / change.norm()), float(of_merged[kept].norm() / change[kept].norm())]


def _tokenizer(folder, image, markers, more=()):
    """Its template takes text or content parts, and writes `image` for a picture."""
    import transformers

    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' }}"
        "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
        "{{ '" + image + "' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tiny.tokenizer(folder, template), extra_special_tokens=markers
    )
    tokenizer.add_tokens(list(more), special_tokens=True)
    Path(folder, "tokenizer_config.json").unlink()
    return tokenizer


def _idefics3(folder):
    """A picture is 4 tokens, unsplit."""
    import transformers

    tokenizer = _tokenizer(folder, "<image>", {}, ["<global-img>"])
    size = {"longest_edge": 32}
    images = transformers.Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    settings = {"vision_config": TOWER | {"image_size": 32, "patch_size": 8}, "scale_factor": 2, "pad_token_id": 2}
    return settings | {"image_token_id": processor.image_token_id}, processor


def _qwen(folder):
    """A picture is 1 to 16 tokens, by its size."""
    import transformers

    tokenizer = _tokenizer(folder, "<|vision_start|><|image_pad|><|vision_end|>", QWEN_MARKERS)
    sizes = {"patch_size": 8, "size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}}
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
    tower |= {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_MARKERS.items()}
    return {"vision_config": tower} | ids, transformers.Qwen3VLProcessor(
        images, tokenizer, videos, tokenizer.chat_template
    )


def _gemma3(folder):
    """A picture is 4 tokens, which attend to each other both ways."""
    import transformers

    tokenizer = _tokenizer(folder, "<start_of_image>", GEMMA_MARKERS)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    tower = TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in GEMMA_MARKERS.items()}
    processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 4)
    return {"vision_config": tower, "mm_tokens_per_image": 4} | ids, processor


def _gemma4(folder):
    """A picture is up to 70 tokens. The model has no audio tower."""
    import transformers

    markers = {name: f"<|{name}|>" for name in (*GEMMA_MARKERS, "audio_token", "boa_token", "eoa_token")}
    tokenizer = _tokenizer(folder, markers["image_token"], markers)
    tokenizer.pad_token = (
        "<|spare|>"  # an image's tokens read its embedding, and Unsloth replaces a pad that ends turns
    )
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**sizes),
        tokenizer,
        transformers.Gemma4VideoProcessor(**sizes),
        tokenizer.chat_template,
        70,
    )
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 256}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()}
    return {"vision_config": tower, "video_token_id": processor.video_token_id} | ids, processor


_QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": ROPE_3D | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": SLIDING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 272,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 4,
}
_GPT_OSS = SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
_LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_GRANITE = {
    "layer_types": ["mamba", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "logits_scaling": 2.0,
    "embedding_multiplier": 3.0,
}

FAMILIES = {
    "llama": Family("Llama", "llama", {}),
    "qwen2": Family("Qwen2, Qwen2.5", "qwen2", {}),
    "qwen3": Family("Qwen3", "qwen3", {}),
    "qwen3_moe": Family("Qwen3 MoE", "qwen3_moe", _QWEN3_MOE, experts=4),
    "qwen3_5": Family("Qwen3.5", "qwen3_5", _QWEN3_5, _qwen),
    "mistral": Family("Mistral", "mistral", {"sliding_window": 8}),
    "phi3": Family("Phi-3, Phi-4-mini", "phi3", {}),
    "gemma3_text": Family("Gemma 3 (270M, 1B)", "gemma3_text", SLIDING),
    "gemma3": Family("Gemma 3 (4B and up)", "gemma3", SLIDING, _gemma3),
    "gemma4": Family("Gemma 4", "gemma4", _GEMMA4, _gemma4),
    "gpt_oss": Family("gpt-oss", "gpt_oss", _GPT_OSS, experts=4),
    "lfm2": Family("LFM2", "lfm2", _LFM2),
    "granite": Family("Granite 4 hybrid", "granitemoehybrid", _GRANITE),
    "idefics3": Family("SmolVLM, Idefics3", "idefics3", {"model_type": "llama"}, _idefics3),
    "qwen3_vl": Family("Qwen3-VL", "qwen3_vl", {"rope_parameters": ROPE_3D}, _qwen),
}
WITH_VISION = [name for name, family in FAMILIES.items() if family.vision]

# What runs in the rehearsal, and whether `make test-slow` runs it. `make test-families` runs them all.
# On a T4 the scaler skips both steps of the tiny LFM2 and Qwen3-VL; on a 4090, bfloat16 rounds Qwen3.5's and
# Gemma 4's updates by a sixth.
REHEARSED = {
    Case("llama", "t4", "transformers"): False,
    Case("qwen2", "t4", "transformers"): False,
    Case("qwen3_moe", "t4", "transformers"): False,
    Case("qwen3_5", "t4", "transformers"): False,
    Case("mistral", "t4", "transformers"): False,
    Case("gemma3", "t4", "transformers"): False,
    Case("granite", "t4", "transformers"): False,
    Case("qwen3", "4090", "transformers"): False,
    Case("qwen3_moe", "4090", "transformers"): False,
    Case("phi3", "4090", "vllm"): False,
    Case("gemma3_text", "t4", "transformers"): False,
    Case("gemma3_text", "4090", "transformers"): False,
    Case("gemma4", "t4", "transformers"): False,
    Case("gpt_oss", "t4", "transformers"): False,
    Case("gpt_oss", "4090", "transformers"): False,
    Case("lfm2", "4090", "transformers"): True,
    Case("granite", "4090", "transformers"): False,
    Case("idefics3", "t4", "vllm"): False,
    Case("qwen3_vl", "4090", "vllm"): True,
}
