"""What streaming means, as a trial for any real sampler."""

import threading

import anyio
import pytest

from kit.core.protocols import Request, SamplingParams
from kit.execution.scheduler import gather, on_host, run


def draws_do_not_depend_on_arrival(sampler, tolerance):
    """Requests that come one by one, backwards, while a reward holds the main thread, draw what they do together."""
    requests = [Request([5, 6, *range(40, 40 + i)], SamplingParams(3 + i, top_k=2), 1000 * i) for i in range(4)]
    with sampler.session():
        together = run(gather, map(sampler.generate, requests))

    all_sampled, apart = threading.Event(), {}

    async def backwards():
        async def one(i):
            while (sampler.iterations or 0) < 3 - i:
                await anyio.sleep(0.001)
            apart[i] = await sampler.generate(requests[i])

        await gather(map(one, range(4)))
        all_sampled.set()

    with sampler.session():
        waited, _ = run(gather, [on_host(lambda: all_sampled.wait(120)), backwards()])
    assert waited.result()
    for i, sample in enumerate(together):
        assert apart[i].ids == sample.ids and apart[i].log_probs == pytest.approx(sample.log_probs, abs=tolerance)
