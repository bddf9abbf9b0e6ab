"""The built-in rewards, which `kit.rewards` exports."""
