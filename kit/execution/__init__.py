"""Running users' code under a time limit."""
