"""`kit train`: set-up, the pipeline, resuming, forking and early stopping. Start at command.py."""
