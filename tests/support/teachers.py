"""Teachers for the tiny recipe, and a reward that lets a run with one be replayed."""

from pathlib import Path

from tests.support import tiny

ROWS = [row | {"note": f"It is {row['answer']}."} for row in tiny.ROWS]
OTHER_SIZE = {"hidden_size": 32, "num_hidden_layers": 3, "head_dim": 8}


def low_tokens(completion_ids, loss_mask, tied, note, log_extra):
    """As the tiny recipe's, but a reply that begins with an even token has succeeded."""
    log_extra("mask", loss_mask)
    log_extra("hint", note)
    scores = tiny.low_tokens(completion_ids, tied, log_extra)
    return [score if flat or ids[0] % 2 else 1.0 for ids, flat, score in zip(completion_ids, tied, scores, strict=True)]


def changes(teacher, weight=1.0):
    return {"teacher": teacher, "data.source": ROWS, "rewards": [(low_tokens, weight)]}


def adapter(folder, base, **lora):
    """A random adapter for the base, as plain PEFT saves one."""
    import peft
    import torch
    import transformers

    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **lora)).save_pretrained(folder)
    return str(Path(folder).resolve())


def other_model(folder):
    return tiny.decoder(Path(folder).resolve(), **OTHER_SIZE)
