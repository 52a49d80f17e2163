"""Act when the program imports a module, without paying for that import otherwise.

Every Python under `outboard run` imports this as it starts. wrapt has such hooks too, but takes
several times as long to import, and may be missing where outboard is only on PYTHONPATH.
"""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        # Libraries look for a module's spec without importing it, so the watch ends only here.
        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                if "." in name:  # Python does this only after we return.
                    parent, _, child = name.rpartition(".")
                    setattr(sys.modules[parent], child, module)
                self._action()

        loader.exec_module = execute_then_act
        return spec


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Call `action` once, right after the module's import, or now if that has happened."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
