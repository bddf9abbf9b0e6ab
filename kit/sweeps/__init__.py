"""Sweeps: a grid of settings, a process for each trial, and the result."""
