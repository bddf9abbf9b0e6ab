"""Running code that a model wrote. docs/sandbox.md says what it stops, and what it does not."""

from kit.sandbox.running import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox"]
