"""The files that sandboxed code may read: Python itself, and the packages that it is allowed."""

import contextlib
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from kit.support.errors import UsageError

_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo", "/dev/urandom")


def python_files() -> list[str]:
    """The standard library, and the shared libraries that its modules load."""
    own = [sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED"), Path(sys.base_prefix, "lib")]
    return list(dict.fromkeys(str(path) for path in [*own, *_SYSTEM] if path and Path(path).exists()))


@functools.cache
def package_files(packages: Sequence[str]) -> dict[str, Path]:
    """The top-level files and folders of these packages and of those that they need, by name."""
    found: dict[str, Path] = {}
    pending, seen = [name for package in packages for name in _distributions_of(package)], set()
    while pending:
        with contextlib.suppress(metadata.PackageNotFoundError):
            distribution = metadata.distribution(pending.pop())
            if distribution.name in seen:
                continue
            seen.add(distribution.name)
            tops = {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}
            found |= {top: Path(str(distribution.locate_file(top))) for top in tops}
            needs = map(Requirement, distribution.requires or [])
            pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return {name: path for name, path in found.items() if path.exists()}


def _distributions_of(package: str) -> list[str]:
    if package in sys.stdlib_module_names:
        return []
    if package.isidentifier() and importlib.util.find_spec(package):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return [metadata.distribution(package).name]
        if names := metadata.packages_distributions().get(package):  # slow, so it comes second
            return names
    raise UsageError(
        f"The sandbox's packages name {package!r}, which is not an installed package. Install it, and give the "
        "name that `import` takes."
    )
