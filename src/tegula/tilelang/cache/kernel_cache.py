"""TileLang's view of Tegula's one disk cache."""

from __future__ import annotations

from typing import Any

from tegula.tilelang.engine.param import KernelParam, dump_kernel_params, load_kernel_params
from tegula.toolchain import store


class KernelCache:
    """Entries of `tegula.toolchain.store`, with its checksums, atomic writes and size limit."""

    params_path = "params.json"
    device_kernel_path = "device_kernel.cu"
    host_kernel_path = "host_kernel.txt"

    def clear_cache(self) -> None:
        """Remove every entry."""
        store.clear()

    def _get_cache_path(self, key: str) -> str:
        return str(store.entry_path(key))

    _get_write_cache_path = _get_cache_path

    def _save_kernel_to_disk(self, key: str, kernel: Any) -> None:
        files = {
            self.params_path: dump_kernel_params(kernel.params),
            self.device_kernel_path: kernel.kernel_source,
            self.host_kernel_path: kernel.adapter.get_kernel_source(),
        }
        store.write_entry(key, {name: text.encode() for name, text in files.items()})

    def load_params(self, key: str) -> list[KernelParam] | None:
        """The parameters in an entry, or None if it is missing or damaged."""
        entry = store.read_entry(key) or {}
        return load_kernel_params(entry[self.params_path].decode()) if self.params_path in entry else None
