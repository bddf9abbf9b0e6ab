"""What `grpo.stop` means, as a trial for any real sampler."""

import pytest

from kit.core.protocols import Request, SamplingParams
from kit.execution.scheduler import gather, run
from tests.support import tiny


def agree_with_cutting_afterwards(model, prompts, tokens):
    """Greedy samples with stop strings are those without, cut at the first token that completes a string."""

    def text(ids):
        return model.policy.chat.backend.decode(ids, skip_special_tokens=False)

    def sampled(limits, stop=()):
        requests = [Request(ids, SamplingParams(most, 0, stop=stop), i) for i, (ids, most) in enumerate(limits)]
        with model.sampler.session():
            return run(gather, map(model.sampler.generate, requests))

    limits = [([5, 6 + i, 40 + 3 * i], tokens) for i in range(prompts)]
    whole = sampled(limits)
    pairs = [text(sample.ids[i : i + 2]) for sample in whole for i in range(len(sample.ids) - 2)]
    # Strings of two tokens that the model does write, a marker, and one that is only in a prompt.
    stop = (*[pair for pair in pairs if pair.isascii()][:3], tiny.SPECIALS[4], text(limits[0][0]))
    ends = [
        next((end for end in range(len(sample.ids) + 1) if any(s in text(sample.ids[:end]) for s in stop)), None)
        for sample in whole
    ]
    assert any(end and end < len(sample.ids) for end, sample in zip(ends, whole, strict=True))

    # One has room for exactly the token that completes its string, and is not truncated.
    tight = next(i for i, end in enumerate(ends) if end)
    limits[tight] = (limits[tight][0], ends[tight])
    stopped = sampled(limits, stop)
    for sample, before, end in zip(stopped, whole, ends, strict=True):
        assert (sample.ids, sample.is_finished) == (before.ids[:end], before.is_finished or end is not None)
        assert sample.log_probs == pytest.approx(before.log_probs[:end], abs=0.05)
