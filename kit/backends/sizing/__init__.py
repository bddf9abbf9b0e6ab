"""Sizing a model: its weights, the memory that a run takes, and the limits that follow."""
