"""Tiny models, and a recipe that they can learn."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from kit import GRPO, Data, Eval, Lora, Model, Recipe

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<|spare|>"]
VOCABULARY = len(SPECIALS) + 256
ROWS = [{"prompt": f"{'so ' * (i % 4)}{i} + 1", "answer": str(i + 1), "tied": i % 3 == 0} for i in range(30)]
CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "max_position_embeddings": 4096,
    "vocab_size": VOCABULARY,
    "bos_token_id": 3,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def tokenizer(folder, template=CHATML, *, wrap=None, eos="<|im_end|>"):
    """One token for each byte. Its pad is its end of turn, as SmolLM2's is."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    vocabulary = {token: i for i, token in enumerate([*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    backend.add_special_tokens(SPECIALS)
    if wrap:
        backend.post_processor = processors.TemplateProcessing(
            wrap, special_tokens=[(t, vocabulary[t]) for t in SPECIALS]
        )
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "pad_token": eos, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return str(folder)


def weightless(folder, **changes):
    """All of a model that the kit reads without torch."""
    tokenizer(folder)
    Path(folder, "config.json").write_text(json.dumps({"model_type": "llama"} | CONFIG | changes))
    return str(folder)


def decoder(folder, kind="llama", **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIG | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [2, *range(230, 261)]  # so that completions differ in length
    model.to(torch.bfloat16).save_pretrained(folder)
    return tokenizer(folder)


def encoder_decoder(folder, kind):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {
        "t5": {"d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
        "bart": {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 64,
            "decoder_ffn_dim": 64,
            "init_std": 0.1,
        },
    }[kind]
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, d_model=32, decoder_start_token_id=0, eos_token_id=2, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.generation_config.eos_token_id = [2, *range(230, 261)]
    model.generation_config.forced_bos_token_id = 3 if kind == "bart" else None
    model.save_pretrained(folder)
    return tokenizer(folder, None, wrap="$A <|im_end|>")


def low_tokens(completion_ids, tied, log_extra, **_):
    """Something that a random model can learn. It logs the ids, from which tests replay a run."""
    log_extra("ids", completion_ids)
    return [
        0.5 if flat else 1 - sum(ids) / len(ids) / VOCABULARY for ids, flat in zip(completion_ids, tied, strict=True)
    ]


def recipe(model):
    return Recipe(
        model=Model(model, bits=16, lora=Lora(rank=4, alpha=8)),
        data=Data(ROWS, held_out=4),
        rewards=[low_tokens],
        grpo=GRPO(
            steps=3,
            group_size=4,
            prompts_per_step=3,
            max_prompt_tokens=96,
            max_new_tokens=8,
            learning_rate=0.01,
            warmup_steps=0,
        ),
        eval=Eval(retain=False),
    )


def recipe_file(folder, model, changes=None, code=""):
    file = Path(folder, "tiny_task.py")
    file.write_text(
        f"from tests.support import tiny\n\nrecipe = tiny.recipe({model!r}).replace({changes or {}!r})\n{code}"
    )
    return file


def lines(run, name):
    return [json.loads(line) for line in Path(run, f"{name}.jsonl").read_text().splitlines()]


def weights(run):
    return next(path for path in Path(run).glob("*/*.safetensors")).read_bytes()


# Rows of the shape of each shipped recipe's dataset.
def rows_for(name, count=30):
    def sums(i):
        return f"What is {i} times 1000?", f"It is {i} thousands.\nSo we have $\\boxed{{{i}000}}$."

    def chat(*turns):
        return [{"role": role, "content": content} for role, content in turns]

    shapes = {
        "phi4-aha": lambda i: {
            "messages": chat(*[("system", "You are helpful.")] * (i % 2), ("user", sums(i)[0])),
            "reasoning": "SECRET thoughts",
            "answer": "SECRET reply",
            "model": "r1",
        },
        "gsm8k": lambda i: {"question": sums(i)[0], "answer": f"SECRET {i}*1000=<<{i}*1000={i}000>>\n#### {i},000"},
        "qwen-numina": lambda i: {
            "problem": sums(i)[0],
            "solution": "SECRET " + sums(i)[1],
            "messages": chat(("user", sums(i)[0]), ("assistant", "SECRET " + sums(i)[1])),
        },
        "qwen-code": lambda i: {
            "task_id": i,
            "text": f"Write a function to multiply by {i}.",
            "code": f"def times(x):\r\n\treturn {i} * x  # SECRET",
            "test_list": [f"assert times(1) == {i}", f"assert times(2) == {2 * i}, 'SECRET'"],
            "test_setup_code": "",
            "challenge_test_list": [],
        },
        "qwen3-math": lambda i: {
            "prompt": sums(i)[0],
            "solution": f"{i}000",
            "source_prompt": chat(("user", "SECRET")),
        },
        "t5-summary": lambda i: {
            "id": str(i),
            "article": f"News {i}. " + "More words. " * 300,
            "highlights": f"SECRET item {i} made the news.",
        },
        "qwen-qa-judge": lambda i: {
            "question": f"Who wrote song {i}?",
            "answer": f"SECRET: she did, in year {i}.",
            "input_ids": [i],
            "attention_mask": [1],
            "labels": [i],
        },
    }
    return [shapes["gsm8k" if name.endswith(("gsm8k", "teacher")) else name](i) for i in range(1, count + 1)]


def data_file(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(Path(name).resolve())


HUB_RECIPES = [
    "phi4-aha",
    "qwen-gsm8k",
    "llama-gsm8k",
    "gemma-gsm8k",
    "qwen-numina",
    "qwen-qa-judge",
    "t5-summary",
    "qwen3-math",
    "qwen-code",
    "qwen-teacher",
]
