"""Bases that put an export to the test."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.support.families import export  # noqa: F401 - for a worker that has this module
from tests.support.tiny import decoder  # noqa: F401

PROBE = [*range(5, 99)]
END_OF_TURN, END_OF_CALL = 2, 4
EMBEDDING_CASES = [
    (True, 16, ("embed_tokens",)),
    (True, 4, ("embed_tokens", "lm_head")),
    (False, 16, ("embed_tokens", "lm_head")),
    (True, 16, ("lm_head",)),
    (True, 16, ("embed_tokens", "lm_head")),
    (False, 4, ("lm_head",)),
    (False, 16, ("embed_tokens",)),
]
"""Whether the base ties its embeddings, its bits, and what is trained."""


def never_stopping(source):
    """A copy of the model whose files name neither its end of turn nor its end of a call, and ask for penalties."""
    folder = Path(shutil.copytree(source, "base")).resolve()

    def change(name, **fields):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))

    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|spare|>", "<|call|>"))
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] + "{# <|call|> #}"
    change("tokenizer_config.json", eos_token="<|endoftext|>", pad_token="<s>", chat_template=template)
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    change("config.json", eos_token_id=0, task_specific_params={"text-generation": sampling})
    change("generation_config.json", eos_token_id=0, _from_model_config=False, **sampling)
    return str(folder)


def logits_of(folder, adapter=None):
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    return model(input_ids=torch.tensor([PROBE])).logits.detach().numpy()


def merge_error(merged, base, adapter):
    """How far a merged export's logits are from those of PEFT's adapter on a base, as a share of what it changed."""
    trained = logits_of(base, adapter)
    return np.linalg.norm(logits_of(merged) - trained) / np.linalg.norm(logits_of(base) - trained)
