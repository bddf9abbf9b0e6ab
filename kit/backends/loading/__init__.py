"""Loading a model and its adapter, with Unsloth or with plain transformers."""
