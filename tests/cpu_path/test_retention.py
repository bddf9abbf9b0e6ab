"""Retention with real weights."""

import pytest

from tests.support import retention
from tests.support.marks import slow


@pytest.mark.parametrize(("kind", "changes"), [("model", {}), *slow(("model", {"model.lora": None}), ("bart", {}))])
def test_likelihood_tells_how_far_a_model_moved(recipe, request, kind, changes):
    retention.check(recipe.replace({"model.name": request.getfixturevalue(kind)} | changes))
