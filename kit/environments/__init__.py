"""Tasks: how an episode starts, what answers the model, and when it ends."""
