"""TileLang's settings, as views of Tegula's own."""

from __future__ import annotations

import os

from tegula.toolchain import store


class Environment:
    """Where compiled kernels are kept, and whether they are."""

    @property
    def TILELANG_CACHE_DIR(self) -> str:
        """The folder of Tegula's cache."""
        return str(store.root())

    @TILELANG_CACHE_DIR.setter
    def TILELANG_CACHE_DIR(self, path: str | os.PathLike[str] | None) -> None:
        store.set_root(None)
        if path is not None and str(path) != self.TILELANG_CACHE_DIR:
            store.set_root(path)

    def is_cache_enabled(self) -> bool:
        """Whether compiled kernels are read from the disk and written to it."""
        return store.enabled()

    def enable_cache(self) -> None:
        """Read and write compiled kernels, unless `TEGULA_CACHE=0`."""
        store.set_enabled(None)

    def disable_cache(self) -> None:
        """Compile every kernel afresh in this process."""
        store.set_enabled(False)


env = Environment()
enable_cache, disable_cache, is_cache_enabled = env.enable_cache, env.disable_cache, env.is_cache_enabled
