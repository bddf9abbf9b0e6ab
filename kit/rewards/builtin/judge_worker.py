"""The worker behind a local judge or reward model. Each model is loaded on its first call, and stays.

It is a process of its own, since Unsloth rewrites the model classes in the one that trains.
"""

import functools
from collections.abc import Callable
from typing import Any

from kit.rendering.chat_format import ChatFormat
from kit.support import hub
from kit.support.env_vars import local_rank
from kit.support.errors import KitError, UsageError


def load(task: str, name: str, device: str, label: str | None = None) -> None:
    _grader(task, name, device, label)


def score(task: str, name: str, device: str, request: Any, label: str | None = None) -> Any:
    import torch

    with torch.no_grad():
        return _grader(task, name, device, label)(request)


@functools.cache
def _grader(task: str, name: str, device: str, label: str | None) -> Callable[[Any], Any]:
    return _judge(name, device) if task == "grade" else _classifier(name, device, label or "")


def _load(kind: Any, name: str, device: str) -> Any:
    import torch

    if device == "auto":
        device = f"cuda:{local_rank()}" if torch.cuda.is_available() else "cpu"
    is_mixed = device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        return kind.from_pretrained(name, dtype=torch.bfloat16 if is_mixed else torch.float32).to(device).eval()
    except Exception as error:
        raise hub.explain(error, "model", name) from error


def _judge(name: str, device: str) -> Callable[[Any], Any]:
    """A local judge: the expected grade over five digits, in one forward pass, never unreadable and rarely tied."""
    import torch
    import transformers

    chat = ChatFormat.load(name, template_options={"enable_thinking": False})
    model = _load(transformers.AutoModelForCausalLM, name, device)
    assert chat.backend
    digits = [chat.backend.encode(digit, add_special_tokens=False).ids[-1] for digit in "12345"]
    opening, comma = chat.rough_ids("["), chat.rough_ids(",")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    def expected_grades(request: Any) -> list[float]:
        """Several grades are read as the judge writes its list, each after the likeliest before it."""
        messages, count = request
        unread, cache, grades = chat.encode(messages) + (opening if count > 1 else []), None, []
        if context and len(unread) + (count - 1) * (1 + len(comma)) > context:  # most models would grade it anyway
            raise KitError(f"{len(unread)} tokens do not fit {name}'s context of {context}. Use a judge with more.")
        for _ in range(count):
            ids = torch.tensor([unread], device=model.device)
            output = model(input_ids=ids, past_key_values=cache, use_cache=count > 1, logits_to_keep=1)
            chances = output.logits[0, -1, digits].float().softmax(0).cpu()
            grades.append(float(chances @ torch.linspace(0, 1, len(digits))))
            unread, cache = [digits[chances.argmax()], *comma], output.past_key_values
        return grades

    return expected_grades


def _classifier(name: str, device: str, label: str) -> Callable[[Any], Any]:
    import transformers

    model = _load(transformers.AutoModelForSequenceClassification, name, device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    labels = {text.lower(): int(index) for index, text in model.config.id2label.items()}
    if label and label.lower() not in labels:
        raise UsageError(f"{name} has no label {label!r}. It has: {', '.join(labels)}.")
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 4096))
    encode = functools.partial(tokenizer, truncation=True, max_length=longest, return_tensors="pt")

    def classify(pair: Any) -> float:
        question, reply = pair
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            tokenizer.truncation_side = "left"  # the score is read at the reply's end
            inputs = encode(tokenizer.apply_chat_template(turns, tokenize=False), add_special_tokens=False)
        else:  # one logit ranks a pair; several classify a text
            inputs = encode(question, reply) if len(labels) == 1 else encode(reply)
        logits = model(**inputs.to(model.device)).logits[0].float()
        return float(logits[0] if len(labels) == 1 else logits.softmax(0)[labels.get(label.lower(), -1)])

    return classify
