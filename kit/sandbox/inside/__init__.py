"""What runs in the sandbox's own interpreter. It has the standard library and this folder, and no more of the kit."""
