"""Before anything is downloaded: which backend, what fits (plan), and whether the machine is ready (doctor)."""
