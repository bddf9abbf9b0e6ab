"""The short functions that join the rest. The CLI, the notebooks and users' scripts all call these."""
