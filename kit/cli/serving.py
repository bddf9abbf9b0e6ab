"""The command that starts a sampling server."""
