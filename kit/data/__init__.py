"""A source's rows -> prompts -> disjoint training and held-out sets."""
