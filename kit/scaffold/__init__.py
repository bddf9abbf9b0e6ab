"""`kit new --data`: from a data file to a recipe that fits it. Each guess ends up in the recipe, in plain view."""
