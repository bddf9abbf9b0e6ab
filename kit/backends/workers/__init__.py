"""Entry points of the worker processes, which keep transformers out of the caller's process."""
