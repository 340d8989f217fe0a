"""Acts once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Watcher:
    """A finder for `sys.meta_path` that leaves the finding to the others."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action = name, action
        self._has_acted = False
        self._searching: set[int] = set()  # Threads. Numba's finder asks all others too.

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or self._has_acted or get_ident() in self._searching:
            return None
        self._searching.add(get_ident())
        try:
            # Old copies of six install a finder that has only `find_module`.
            finders = [one for one in sys.meta_path if hasattr(one, "find_spec")]
            spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self._searching.remove(get_ident())
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self.watch(spec.loader)
        return spec

    def watch(self, loader: Any) -> None:
        run = loader.exec_module

        def run_and_act(module: Any) -> None:
            if module.__name__ != self._name:  # A loader can serve many.
                run(module)
                return
            loader.exec_module = run  # It may be pickled.
            run(module)
            if not self._has_acted:
                self._has_acted = True
                self._action(module)

        loader.exec_module = run_and_act


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action` once with the module: now if it has been imported, or else at the end of its import."""
    module = sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, Watcher(name, action))
    elif type(module).__name__ == "_LazyModule":  # Of importlib's LazyLoader. Any attribute would load it.
        Watcher(name, action).watch(object.__getattribute__(module, "__spec__").loader)
    else:
        action(module)
