"""The run folder: what is written, and reading it back."""
