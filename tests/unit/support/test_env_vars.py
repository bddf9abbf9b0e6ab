"""The environment variables that the kit sets for the libraries."""

import pytest

from kit.support.env_vars import library_defaults


@pytest.mark.parametrize(
    ("own", "count"), [({}, "3000"), ({"GOMP_SPINCOUNT": "5"}, None), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_openmp_spins_briefly_unless_the_user_has_said_otherwise(monkeypatch, own, count):
    monkeypatch.setattr("os.environ", own)
    assert library_defaults().get("GOMP_SPINCOUNT") == count
