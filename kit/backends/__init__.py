"""The only code that imports torch, Unsloth, TRL, vLLM, PEFT and transformers into the process that trains.

The Backend classes, and the modules that they import at the top, load none of those, so that a plan is quick.
A backend imports the rest once it has started, because Unsloth must come before transformers and TRL.
"""
