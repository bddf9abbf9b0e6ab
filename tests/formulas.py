"""GRPO as the papers state it, one completion at a time, with plain transformers, PEFT and SGD.

It shares none of the kit's maths. A test trains with the kit, replays the run's rollouts here, and compares.
"""

import bisect
import copy
import itertools
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file

from kit.support.env_vars import cache_folder
from tests.support import tiny

SGD = {
    "grpo.optim": "sgd",
    "grpo.lr_scheduler_type": "constant",
    "grpo.max_grad_norm": 0,
    "grpo.learning_rate": 0.3,
    "data.held_out": 0,
}


def start(recipe, adapter=None):
    name, lora = recipe.model.name, recipe.model.lora
    config = transformers.AutoConfig.from_pretrained(name)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_pretrained(name, dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    elif lora:
        torch.manual_seed(recipe.grpo.seed)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets or "all-linear")
        )
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def with_images(model, messages, ids):
    """As transformers' own processor takes a prompt whose turns begin with their images."""
    turns = []
    for turn in messages:
        files = [cache_folder() / "images" / image["file"] for image in turn.get("images", [])]
        parts = [*({"type": "image", "path": str(file)} for file in files), {"type": "text", "text": turn["content"]}]
        turns.append({"role": turn["role"], "content": parts})
    processor = transformers.AutoProcessor.from_pretrained(model.config.name_or_path)
    inputs = processor.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    following = {"input_ids": ids, "attention_mask": [1] * len(ids)}
    following |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], [0] * len(ids))
    return {
        name: torch.cat([value, value.new_tensor([following[name]])], 1) if name in following else value
        for name, value in inputs.items()
    }


def log_probs(model, tokenizer, messages, ids, temperature=1.0, top_k=None):
    return distributions(model, tokenizer, messages, ids, temperature, top_k)[range(len(ids)), ids]


def distributions(model, tokenizer, messages, ids, temperature=1.0, top_k=None):
    if any("images" in turn for turn in messages):
        inputs = with_images(model, messages, ids)
    elif model.config.is_encoder_decoder:
        first = [0, 3] if model.config.model_type == "bart" else [0]
        inputs = {"input_ids": [tokenizer(messages[-1]["content"]).input_ids], "decoder_input_ids": [first + ids]}
    else:
        inputs = {
            "input_ids": [
                tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"] + ids
            ]
        }
    logits = model(**{name: torch.as_tensor(value) for name, value in inputs.items()}).logits[0, -len(ids) - 1 : -1]
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    return (logits / temperature).log_softmax(-1)


def gdpo(lines, grpo, weights):
    table = np.array([[line["rewards"][name] for name in weights] for line in lines], dtype=float)
    table = np.ma.masked_invalid(table).reshape(-1, grpo.group_size, len(weights))
    each = (table - table.mean(1, keepdims=True)) / (table.std(1, ddof=1, keepdims=True) + 1e-4)
    sums = (each * list(weights.values())).sum(2).flatten()
    return ((sums - sums.mean()) / (sums.std(ddof=1) + 1e-4)).filled(0).tolist()


def advantages(lines, grpo, rule=None):
    """`rule` is None for GRPO's, "maxrl", or GDPO's weights by their rewards' names."""
    if rule == "alone":
        return [0.0] * len(lines)
    if isinstance(rule, dict):
        return gdpo(lines, grpo, rule)
    scores = torch.tensor([line["rewards"]["low_tokens"] for line in lines], dtype=torch.float64).view(
        -1, grpo.group_size
    )
    centred = scores - scores.mean(1, keepdim=True)
    if rule == "maxrl":
        return (centred / scores.mean(1, keepdim=True)).flatten().tolist()
    scale = grpo.scale_rewards or ("none" if grpo.loss_type == "dr_grpo" else "group")
    divisor = {"group": scores.std(1, keepdim=True) + 1e-4, "batch": scores.std() + 1e-4, "none": 1}[scale]
    return (centred / divisor).flatten().tolist()


def mismatch(token):
    """What a sampler that is made to differ adds to the token's log-probability."""
    return (token % 7 - 4) / 4


def mean_mismatch(lines):
    """The sampler gap that `mismatch` makes over these rollouts' fresh trained tokens."""
    own = []
    for line in (line for line in lines if line["advantage"]):
        ids, mask = line["logged"]["ids"], line["logged"].get("mask", itertools.repeat(1))
        own += [token for token, is_own, age in zip(ids, mask, ages_of(line), strict=False) if is_own and not age]
    return sum(abs(mismatch(token)) for token in own) / len(own) if own else None


def ages_of(line):
    stale = [age for age, count in line.get("ages", []) for _ in range(count)]
    return stale + [0] * (len(line["logged"]["ids"]) - len(stale))


def importance(policies, tokenizer, line, grpo, differs):
    """Each token's probability at its first update, over the one that the sampler gave when it drew it.

    The sampler may differ from the policy that it holds, by "mismatch" or by "top_k".
    """
    ids, settings, ages = line["logged"]["ids"], grpo.passed_through, ages_of(line)
    sampler = policies[line["step"] - 1]
    then = {
        age: log_probs(policies[line["step"] - 1 - age], tokenizer, line["prompt"], ids, grpo.temperature)
        for age in ({0, *ages} if any(ages) else ())
    }
    gaps = -torch.tensor([mismatch(token) if differs else 0.0 for token in ids])
    if differs == "top_k":
        # Rounding may put the k-th token just outside, which changes the others' share by next to nothing.
        old, sampled, nearly = (
            log_probs(sampler, tokenizer, line["prompt"], ids, grpo.temperature, k)
            for k in (None, grpo.top_k, grpo.top_k + 2)
        )
        gaps = old - torch.where(sampled.isinf(), nearly, sampled)
    if not settings.get("vllm_importance_sampling_correction", True):
        gaps = gaps * torch.tensor(ages).bool()
    gaps = gaps + torch.tensor([float(then[0][i] - then[age][i]) if age else 0.0 for i, age in enumerate(ages)])
    level, action = settings.get("vllm_importance_sampling_mode", "token_truncate").split("_")
    ratios = (gaps if level == "token" else gaps.sum().expand_as(gaps)).exp()
    cap = settings.get("vllm_importance_sampling_clip_max", 3.0)
    return ratios.clamp(max=cap) if action == "truncate" else ratios * (ratios <= cap)


def taught(teacher, settings, model, tokenizer, line, grpo):
    """For each token: the teacher's log-probability, and the KL to its top k. A hint ends the user's turn."""
    *earlier, asked = line["prompt"]
    ids, hint = line["logged"]["ids"], f"\n\n{line['logged']['hint']}" if settings.hint else ""
    theirs = distributions(
        teacher, tokenizer, [*earlier, asked | {"content": asked["content"] + hint}], ids, grpo.temperature
    )
    log_q, top = theirs.topk(settings.top_k)
    log_p = distributions(model, tokenizer, line["prompt"], ids, grpo.temperature).gather(1, top)
    return theirs[range(len(ids)), ids], (log_q.exp() * (log_q - log_p) - log_q.exp() + log_p.exp()).sum(1)


def loss(model, policies, reference, tokenizer, lines, grpo, differs, rule=None, bonus=None, teacher=None):
    """The batch's loss, and how many of its tokens were clipped. `policies` has the policy before each step so far.

    `bonus` is what a test added to each token's advantage: "own" for its `mismatch`, or "mean" for its reply's mean.
    `teacher` is its model and its settings. With the rule "alone", the rewards have no say.
    """
    terms, clipped = [], 0
    for line, value in zip(lines, advantages(lines, grpo, rule), strict=True):
        ids = line["logged"]["ids"]
        own = torch.tensor(line["logged"].get("mask", [1] * len(ids))).bool()
        added = torch.tensor([mismatch(token) if bonus else 0.0 for token in ids])[own]
        assert abs(value + float(added.mean()) - line["advantage"]) < 1e-6
        advantage = value + (added.mean() if bonus == "mean" else added)
        if line["cut_off"] and grpo.mask_truncated_completions:
            continue
        first = policies[line["step"] - 1]
        new, old, base = (
            log_probs(m, tokenizer, line["prompt"], ids, grpo.temperature)[own] for m in (model, first, reference)
        )
        distance = 0.0
        if teacher and (rule == "alone" or not teacher[1].hint or line["reward"] < 1):
            theirs, to_top = (teacher[1].weight * each[own] for each in taught(*teacher, model, tokenizer, line, grpo))
            distance, advantage = to_top, advantage + (0 if teacher[1].top_k else theirs - teacher[1].weight * old)
        ratio, weights = (new - old).exp(), importance(policies, tokenizer, line, grpo, differs)[own]
        if grpo.loss_type == "gspo":
            ratio = (new - old).mean().expand_as(new).exp()
            if bonus or teacher:  # GSPO-token
                ratio, weights = ratio.detach() * (new - new.detach()).exp(), weights.mean()
        if grpo.loss_type == "cispo":  # as MiniMax-M1 states it, with no lower bound
            bounded = ratio.clamp(max=1 + (grpo.epsilon_high or 4))
            objective = bounded.detach() * advantage * new
        else:
            bounded = ratio.clamp(1 - grpo.epsilon, 1 + (grpo.epsilon_high or grpo.epsilon))
            objective = torch.minimum(ratio * advantage, bounded * advantage)
        clipped += int((bounded * advantage < ratio * advantage).sum())
        kl = ((base - new).exp() - (base - new) - 1).clamp(max=10)
        terms.append(-weights * objective + grpo.beta * kl + distance)
    if grpo.loss_type in ("grpo", "gspo"):
        return sum(term.mean() for term in terms) / len(lines), clipped
    tokens = sum(map(len, terms)) if grpo.loss_type != "dr_grpo" else len(lines) * grpo.max_new_tokens
    return sum(term.sum() for term in terms) / tokens, clipped


def replay(run, recipe, adapter=None, differs=None, teacher=None, **options):
    """How far the kit's weights are from the formulas', as a share of the update; and the clipped tokens.

    `teacher` is the folders of its base and of its adapter, if it has one.
    """
    grpo = recipe.grpo
    if teacher:
        base = recipe.replace({"model.name": teacher[0], "model.lora": None, "model.bits": 16})
        options["teacher"] = _frozen(start(base, teacher[1])[0]), recipe.teacher
    model, tokenizer = start(recipe, adapter)
    first = reference = _frozen(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad])
    is_steered = grpo.learning_rate == "auto"
    rates = [line["learning_rate"] if is_steered else grpo.learning_rate for line in tiny.lines(run, "metrics")]
    batches = [list(lines) for _, lines in itertools.groupby(tiny.lines(run, "rollouts"), lambda line: line["step"])]
    skipped = [line["grad_norm"] is None for line in tiny.lines(run, "metrics")]  # by float16's scaler
    starts = [line["step"] for line in tiny.lines(run, "metrics") if line["sampled_completions"]]
    step, clipped, policies = 0, 0, {}
    for _, of_round in itertools.groupby(batches, lambda lines: bisect.bisect(starts, lines[0]["step"])):
        if grpo.refresh_reference_every and step % grpo.refresh_reference_every == 0:
            reference = _frozen(model)
        for lines in list(of_round) * grpo.num_iterations:
            policies[step] = _frozen(model)
            value, count = loss(model, policies, reference, tokenizer, lines, grpo, differs, **options)
            optimizer.zero_grad()
            value.backward()
            if not skipped[step]:
                optimizer.param_groups[0]["lr"] = rates[step]
                optimizer.step()
            step, clipped = step + 1, clipped + count
    assert step == grpo.steps
    return distance(next(Path(run).glob("*/*.safetensors")), model, first), clipped


def replay_warm_start(run, recipe, adapter=None):
    """One step of cross-entropy on the examples' replies, against the run's warm-started weights; and its loss."""
    model, tokenizer = start(recipe, adapter)
    first = _frozen(model)
    replies = []
    for row in recipe.warm_start.data.source:
        ids = [*tokenizer(row["solution"]).input_ids, tokenizer.eos_token_id]
        replies.append(log_probs(model, tokenizer, [{"role": "user", "content": row["prompt"]}], ids))
    loss = -torch.cat(replies).mean()
    loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], recipe.warm_start.learning_rate).step()
    return distance(Path(run, "warm_start/weights/adapter_model.safetensors"), model, first), loss.item()


def greedy(recipe, adapter, messages):
    """Plain transformers' reply."""
    model, tokenizer = start(recipe, adapter)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=recipe.grpo.max_new_tokens, repetition_penalty=1.0)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


@torch.no_grad()
def of_rollouts(recipe, adapter, lines):
    """The mean log-probability of their tokens."""
    model, tokenizer = start(recipe, adapter)
    return float(
        torch.cat([log_probs(model, tokenizer, line["prompt"], line["logged"]["ids"]) for line in lines]).mean()
    )


@torch.no_grad()
def of_ids(recipe, adapter, prompts, replies):
    """The log-probabilities of the replies' tokens, one after another."""
    model, _ = start(recipe, adapter)
    found = []
    for prompt, ids in zip(prompts, replies, strict=True):
        logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, -len(ids) - 1 : -1]
        found += logits.log_softmax(-1)[range(len(ids)), ids].tolist()
    return found


def distance(file, model, first):
    def named(m):
        return peft.get_peft_model_state_dict(m) if isinstance(m, peft.PeftModel) else m.state_dict()

    saved = load_file(file)
    found, expected, initial = (
        torch.cat([values[name].flatten() for name in saved]) for values in (saved, named(model), named(first))
    )
    return float((found - expected).norm() / (expected - initial).norm())


def _frozen(model):
    return copy.deepcopy(model).requires_grad_(False)
