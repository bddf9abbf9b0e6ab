"""Every command, in the order that `kit --help` lists them."""

# isort: off
from kit.cli import starting, inspecting, training, experiments, trained_models, serving  # noqa: F401
from kit.cli.app import app

__all__ = ["app"]
