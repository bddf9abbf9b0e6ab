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

_BATCH_TOKENS = 4096  # about one request of the longest kind, so a batch needs no more memory than that


def load(task: str, name: str, device: str, label: str | None = None) -> None:
    _grader(task, name, device, label)


def score(task: str, name: str, device: str, requests: list[Any], label: str | None = None) -> list[Any]:
    import torch

    try:
        with torch.no_grad():
            return _grader(task, name, device, label)(requests)
    finally:
        torch.cuda.empty_cache()  # the update and the sampler, in another process, cannot take it back themselves


def _in_batches(rows: list[Any], lengths: list[int], work: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """`work` on batches of rows of like length, each within `_BATCH_TOKENS` once padded. Results are in order."""
    order = sorted(range(len(rows)), key=lambda i: -lengths[i])
    results: dict[int, Any] = {}
    while order:
        size = max(_BATCH_TOKENS // max(lengths[order[0]], 1), 1)
        batch, order = order[:size], order[size:]
        results.update(zip(batch, work([rows[i] for i in batch]), strict=True))
    return [results[i] for i in range(len(rows))]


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

    def grade(logits: torch.Tensor) -> torch.Tensor:
        return logits.float().softmax(-1).cpu() @ torch.linspace(0, 1, len(digits))

    def one_each(rows: list[list[int]]) -> list[list[float]]:
        """Padded on the right, which no earlier token sees, so that no model needs a mask."""
        ends = sorted({len(row) - 1 for row in rows})
        ids = torch.tensor([row + row[-1:] * (ends[-1] + 1 - len(row)) for row in rows], device=model.device)
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=torch.tensor(ends, device=model.device)).logits
        if logits.shape[1] != len(ends):  # a model that keeps them all
            logits = logits[:, ends]
        grades = grade(logits[..., digits])
        return [[float(grades[i, ends.index(len(row) - 1)])] for i, row in enumerate(rows)]

    def listed(unread: list[int], count: int) -> list[float]:
        """Several grades are read as the judge writes its list, each after the likeliest before it."""
        cache, grades = None, []
        for _ in range(count):
            ids = torch.tensor([unread], device=model.device)
            output = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            logits = output.logits[0, -1, digits].cpu()
            grades.append(float(grade(logits)))
            unread, cache = [digits[logits.argmax()], *comma], output.past_key_values
        return grades

    def expected_grades(requests: list[Any]) -> list[list[float]]:
        rows = [chat.encode(messages) + (opening if count > 1 else []) for messages, count in requests]
        counts = [count for _, count in requests]
        for row, count in zip(rows, counts, strict=True):
            if context and len(row) + (count - 1) * (1 + len(comma)) > context:  # most models would grade it anyway
                raise KitError(f"{len(row)} tokens do not fit {name}'s context of {context}. Use a judge with more.")
        if max(counts) > 1:
            return list(map(listed, rows, counts))
        return _in_batches(rows, list(map(len, rows)), one_each)

    return expected_grades


def _classifier(name: str, device: str, label: str) -> Callable[[Any], Any]:
    import transformers

    model = _load(transformers.AutoModelForSequenceClassification, name, device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    labels = {text.lower(): int(index) for index, text in model.config.id2label.items()}
    if label and label.lower() not in labels:
        raise UsageError(f"{name} has no label {label!r}. It has: {', '.join(labels)}.")
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 4096))
    encode = functools.partial(tokenizer, truncation=True, max_length=longest)
    # A decoder finds a row's end by the pad in its config. Without the tokenizer's there, it takes one row at a time.
    can_pad = tokenizer.pad_token_id is not None
    can_pad = can_pad and tokenizer.pad_token_id == getattr(model.config.get_text_config(), "pad_token_id", None)

    def encoded(question: str, reply: str) -> Any:
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            tokenizer.truncation_side = "left"  # the score is read at the reply's end
            return encode(tokenizer.apply_chat_template(turns, tokenize=False), add_special_tokens=False)
        return encode(question, reply) if len(labels) == 1 else encode(reply)  # one logit ranks a pair

    def scores(rows: list[Any]) -> list[float]:
        side = "left" if model.config.model_type == "xlnet" else "right"  # it alone reads the last column
        inputs = tokenizer.pad(rows, padding=len(rows) > 1, padding_side=side, return_tensors="pt")
        logits = model(**inputs.to(model.device)).logits.float()
        return (logits[:, 0] if len(labels) == 1 else logits.softmax(1)[:, labels.get(label.lower(), -1)]).tolist()

    def classify(pairs: list[Any]) -> list[float]:
        rows = [encoded(*pair) for pair in pairs]
        if not can_pad:
            return [value for row in rows for value in scores([row])]
        return _in_batches(rows, [len(row["input_ids"]) for row in rows], scores)

    return classify
