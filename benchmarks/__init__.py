"""The kit against the script that it replaces. Run these as modules, from the repository's root."""
