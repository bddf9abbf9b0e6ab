"""Landlock: which files this process and its children may open."""

import ctypes
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from .seccomp import checked, libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 1, 1 << 2, 1 << 3
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # how many bits it knows; later ones know 16
_PATH_BENEATH = 1


def version() -> int:
    """Landlock's ABI version; 0 where the kernel has none, or has it switched off."""
    return max(libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1), 0)


def restrict(readable: Sequence[str], scratch: str) -> None:
    everything = (1 << _RIGHTS_BY_VERSION.get(version(), 16)) - 1
    ruleset = checked(libc.syscall(_CREATE_RULESET, struct.pack("Q", everything), ctypes.c_size_t(8), 0))
    rights = {path: _READ_FILE | (_READ_DIR if Path(path).is_dir() else 0) for path in readable}
    for path, allowed in (rights | {scratch: everything, os.devnull: _READ_FILE | _WRITE_FILE}).items():
        opened = os.open(path, os.O_PATH)
        checked(libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, opened), 0))
        os.close(opened)
    checked(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
