"""A module for each verb. The CLI, the notebooks and users' scripts all call these."""
