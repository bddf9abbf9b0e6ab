"""What the plan calls in its worker, which has plain transformers and never uses the GPU."""

from kit.backends.sizing.meta_model import describe
from kit.backends.sizing.random_checkpoint import write as write_random_checkpoint

__all__ = ["describe", "write_random_checkpoint"]
