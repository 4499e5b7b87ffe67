"""Calls back once the program has imported a module. This runs at every start, so it imports nothing itself."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_callbacks: "dict[str, list[Callable[[ModuleType], None]]]" = {}


class _Loader:
    """Stands in for a module's loader until the module's code runs."""

    def __init__(self, loader: "Any", spec: "ModuleSpec") -> None:
        self._loader, self._spec = loader, spec

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._spec.name, ()):
            callback(module)


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, spec)  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()


def when_imported(name: str, callback: "Callable[[ModuleType], None]") -> None:
    """Calls `callback` with the module, at once if it is there already."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
