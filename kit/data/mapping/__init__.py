"""Mapping a source's columns to a prompt's messages, its tools and its gold."""
