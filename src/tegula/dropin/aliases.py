"""The import hook that gives Tegula's front ends their other names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

ALIASES = {"triton": "tegula.triton", "tilelang": "tegula.tilelang", "tvm": "tegula.tilelang.tvm"}
FALLBACKS = {"tvm_ffi": "tegula.tilelang.ffi"}
"""Other libraries need the real packages of these names, so they are served only where none is installed."""


def _within(package: str) -> list[str]:
    """The names of the loaded modules of a package, its own included."""
    return [name for name in list(sys.modules) if name == package or name.startswith(package + ".")]


class AliasFinder:
    """Finds `triton.language` as the very module `tegula.triton.language`, and so on."""

    hidden = False

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, dot, rest = name.partition(".")
        if top not in self._aliases:
            return None
        real = self._aliases[top] + dot + rest
        if real in sys.modules:
            found = sys.modules[real].__spec__ or ModuleSpec(real, None)
        elif (spec := importlib.util.find_spec(real)) is not None:
            found = spec
        else:
            return None
        loader: Any = _AliasLoader(top, found, real)
        alias = ModuleSpec(name, loader, origin=found.origin)
        alias.submodule_search_locations = found.submodule_search_locations
        alias.has_location = found.has_location
        return alias

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        """Answer `importlib.metadata.version("triton")`, without appearing in lists of what is installed."""
        name = (context.name or "").lower()
        if name in ("triton", "tilelang") and name in self._aliases and not self.hidden:
            yield _distribution(name)

    @contextlib.contextmanager
    def hiding(self) -> Iterator[None]:
        """For a while, make it look as if nothing answered to the other names."""
        modules: dict[str, Any] = sys.modules
        loaded = {name: modules.pop(name) for top in ALIASES for name in _within(top)}
        modules.update(dict.fromkeys(ALIASES))  # with None there, `import` raises and `find_spec` gives None
        self.hidden = True
        try:
            yield
        finally:
            self.hidden = False
            for top in ALIASES:
                modules.pop(top, None)
            modules.update(loaded)


class _AliasLoader:
    def __init__(self, top: str, spec: ModuleSpec, real: str) -> None:
        self._top = top
        self._loader: Any = spec.loader
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        """Take a placeholder: the import system would overwrite the real module's `__spec__`."""

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = importlib.import_module(self._real)
        # Importing a submodule binds it in its package, over a function of the same name (`tilelang.jit`).
        # A submodule that is already known by its other name is not imported again.
        package = (ALIASES | FALLBACKS)[self._top]
        for name in _within(package):
            sys.modules.setdefault(self._top + name.removeprefix(package), sys.modules[name])

    def get_code(self, name: str) -> CodeType | None:
        """What `python -m` runs."""
        code: CodeType | None = self._loader.get_code(self._real)
        return code


def _distribution(name: str) -> Distribution:
    import importlib.metadata
    import pathlib

    package = importlib.import_module(ALIASES[name])

    class StandIn(importlib.metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {package.__version__}\nSummary: Served by Tegula\n"
            return fields if filename == "METADATA" else None

        def locate_file(self, path: Any) -> pathlib.Path:
            return pathlib.Path(package.__path__[0]).parent.joinpath(path)

    return StandIn()
