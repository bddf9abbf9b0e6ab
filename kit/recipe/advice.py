"""Advice on a recipe's settings that several parts of the kit give."""


def lower_rate(rate: float | None, part: str = "grpo", known_as: str = "the recent rate") -> str:
    """A clause with a number, since "auto" cannot be lowered. `rate` is what the run has been stepping at."""
    if not rate:
        return f"set {part}.learning_rate to a small number, such as 1e-6"
    return f"set {part}.learning_rate={rate / 3:.1e}, a third of {known_as}"
