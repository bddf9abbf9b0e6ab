"""Stand-ins for the kit's Worker."""

import importlib

from kit.execution.worker import Worker


class ModuleWorker(Worker):
    """Calls a test module's functions by name, so that only the worker imports that module, and transformers."""

    def call(self, name, *arguments, **options):
        return super().call(_by_name, self._name, name, arguments, options)


def _by_name(module, name, arguments, options):
    return getattr(importlib.import_module(module), name)(*arguments, **options)


class InProcess:
    """Does a worker's tasks here, which saves importing torch again and lets a test patch them."""

    def __init__(self, name=""):
        pass

    def call(self, function, *arguments, **options):
        return function(*arguments, **options)

    def close(self):
        pass
