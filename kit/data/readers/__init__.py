"""Readers: the rows of a file, a folder, a hub dataset or a Python object."""
