"""The loop, its batches and its checkpoints. It knows a Sampler and a Learner, and no torch. Start at loop.py."""
