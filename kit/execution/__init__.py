"""Running the kit's coroutines, and users' code under a time limit. Start at scheduler.py."""
