"""Before training: can it learn (check), does it fit (plan), is the machine ready (doctor)."""
