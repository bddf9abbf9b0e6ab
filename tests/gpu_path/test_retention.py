"""Retention through vLLM's engine and Unsloth's `generate`."""

import pytest

from tests.support import retention
from tests.support.marks import slow


@pytest.mark.only_on("t4")
@pytest.mark.parametrize("changes", slow({}, {"model.sampler": "transformers"}))
def test_likelihood_tells_how_far_a_model_moved(recipe, changes):
    retention.check(recipe.replace(changes))
