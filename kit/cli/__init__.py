"""Argument parsing, and nothing else."""

import io
import os
import sys

from kit.support.errors import DISK_FULL, Interrupted, KitError, UsageError, is_disk_full, one_line
from kit.support.text import printable, redact


def main() -> None:
    from kit.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes in any script, whatever the terminal's
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kit")
    except KeyboardInterrupt:
        sys.exit(Interrupted.exit_code)
    except Exception as error:
        if os.environ.get("KIT_DEBUG"):
            raise
        problem = _explained(error)
        print(redact(printable(str(problem))), file=sys.stderr)
        sys.exit(problem.exit_code)


def _explained(error: Exception) -> KitError:
    if isinstance(error, KitError):
        return error
    if is_disk_full(error):
        return KitError(DISK_FULL)
    if isinstance(error, OSError) and error.filename:
        return UsageError(f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
    return KitError(f"{one_line(error)}\nThat was not expected. For the traceback, run again with KIT_DEBUG=1.")
