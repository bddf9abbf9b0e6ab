"""Tests that run whole commands, sweeps, real processes, the sandbox or a browser."""
