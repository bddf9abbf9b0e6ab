"""Can a recipe learn: the checks before training, and the watch during it."""
