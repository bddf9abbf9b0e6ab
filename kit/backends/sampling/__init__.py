"""The Samplers."""
