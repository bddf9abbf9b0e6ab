"""Writing weights for others to load: an adapter's deltas, merged into the base model."""
