"""Rendering messages as tokens, and back: chat templates, tool formats, tags, stop strings and images."""
