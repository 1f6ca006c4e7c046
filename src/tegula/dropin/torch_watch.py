"""The import hook that keeps PyTorch from taking Tegula for Triton, and notices when PyTorch has loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tegula.dropin.aliases import AliasFinder


class TorchWatcher:
    """Hides the aliases while any module of PyTorch loads: many reach into Triton's internals if it is there."""

    def __init__(self, aliases: AliasFinder, on_torch: Callable[[], None] | None) -> None:
        self._aliases = aliases
        self._on_torch = on_torch

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch" or self._aliases.hidden:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    watched: Any = _WatchedLoader(spec, self)
                    spec.loader = watched
                return spec
        return None

    def load(self, loader: Any, module: ModuleType) -> None:
        with self._aliases.hiding():
            loader.exec_module(module)
            if probe := getattr(sys.modules.get("torch.utils._triton"), "has_triton_package", None):
                probe()  # it remembers its first answer
        if module.__name__ == "torch":
            self.catch_up()

    def catch_up(self) -> None:
        """Do what was waiting for PyTorch, if it has loaded."""
        if self._on_torch is not None and "torch" in sys.modules:
            action, self._on_torch = self._on_torch, None
            action()


class _WatchedLoader:
    """Stands in a module's spec until the module runs, and then puts the true loader back."""

    def __init__(self, spec: ModuleSpec, watcher: TorchWatcher) -> None:
        self._spec = spec
        self._loader = spec.loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._watcher.load(self._loader, module)
