"""An agent's gradient, against the formulas and against the same task as a class."""

from itertools import compress, pairwise

import pytest
import torch
from safetensors.torch import load_file

from tests import formulas, scripted
from tests.cpu_path.test_gradient import CLOSE, train
from tests.integration.test_agents import ask, forking, user
from tests.support import tiny

SHORT = {"grpo.steps": 2, "grpo.micro_batch": 5, "grpo.max_new_tokens": 44}


@pytest.mark.parametrize("loss", ["dapo", "grpo"])
def test_forked_episodes_have_the_plain_formulas_gradient(recipe, monkeypatch, loss):
    changes = {"agent": forking, "rewards": [scripted.low_tokens], "grpo.loss_type": loss, "grpo.beta": 0.1}
    run, recipe = train(recipe, SHORT | changes)
    forks = {tuple(line["logged"]["ids"]): line["forks"] for line in tiny.lines(run, "rollouts")}
    assert all(forks.values())
    assert formulas.replay(run, recipe)[0] > 100 * CLOSE  # where a segment sees those before it
    unforked = formulas.log_probs

    def log_probs(model, tokenizer, messages, ids, temperature):
        first, *later = (ids[start:end] for start, end in pairwise([0, *forks[tuple(ids)], len(ids)]))
        parts = [unforked(model, tokenizer, messages, first, temperature)]
        for own in later:
            logits = model(input_ids=torch.tensor([own])).logits[0, :-1] / temperature
            parts += [torch.zeros(1), logits.log_softmax(-1)[range(len(own) - 1), own[1:]]]
        return torch.cat(parts)

    monkeypatch.setattr(formulas, "log_probs", log_probs)
    assert formulas.replay(run, recipe)[0] < CLOSE


def test_an_agent_that_appends_gets_the_weights_that_the_class_does(recipe):
    def one_more(base_url, api_key, messages):
        ask(base_url, api_key, [*messages, ask(base_url, api_key, messages), user("<|im_end|>")])

    def own_tokens(completion_ids, loss_mask):
        return [sum(compress(ids, mask)) % 7 for ids, mask in zip(completion_ids, loss_mask, strict=True)]

    changes = SHORT | {"rewards": [own_tokens], "data.source": [row | {"seed": 0} for row in tiny.ROWS]}
    changes |= {"data.shuffle": False}
    as_class, _ = train(recipe, changes | {"environment": scripted.OneMore}, "class")
    as_agent, _ = train(recipe, changes | {"agent": one_more})
    assert all(line["turns"] > 1 and line["grad_norm"] and not line["forked"] for line in as_agent.metrics)
    torch.testing.assert_close(*(load_file(next(run.path.glob("*/*.safetensors"))) for run in (as_agent, as_class)))
