"""Paired before-and-after statistics."""
