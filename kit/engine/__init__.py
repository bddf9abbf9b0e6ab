"""Load, sample, update, export: the only code that imports torch, Unsloth, TRL, vLLM and PEFT.

Unsloth must be imported before transformers and TRL. So the other layers come in through `loading`, which
sees to that, and import the rest of this package only once they hold a policy.
"""
