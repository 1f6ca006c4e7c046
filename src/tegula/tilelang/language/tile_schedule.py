"""Walking the tiles of a matrix from a persistent kernel."""

from __future__ import annotations

import inspect
from typing import Any

from tegula.tilelang.carver.arch import driver
from tegula.tilelang.frontend.functions import Macro
from tegula.tilelang.frontend.values import binary, wrap
from tegula.tilelang.language.allocate import alloc_var
from tegula.tilelang.language.math_intrinsics import ceildiv

__all__ = ["PersistentTileScheduler", "meta_class"]


def meta_class(cls: type) -> type:
    """Make macros of a class's ordinary methods."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(cls, name, Macro(method))
    return cls


class PersistentTileScheduler:
    """Gives a worker every `num_workers`-th tile, in bands `swizzle_size` wide.

    Loop with `init(worker)`, `while valid()` and `next_tile()`, reading `m_idx` and `n_idx`; or call `coord`.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        self.num_workers = driver.get_num_sms() // cluster_size if num_workers is None else num_workers
        self.swizzle_size, self.cluster_size, self.column_major = swizzle_size, cluster_size, column_major
        self.rows, self.columns = ceildiv(num_m_tiles, cluster_size), num_n_tiles
        if stateful:
            self._tile, self._trip = alloc_var("int32"), alloc_var("int32")

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The row and the column of a tile."""
        length, breadth = (self.rows, self.columns) if self.column_major else (self.columns, self.rows)
        first, within = (
            tile_id // (length * self.swizzle_size) * self.swizzle_size,
            tile_id % (length * self.swizzle_size),
        )
        width = wrap(binary("max", binary("min", self.swizzle_size, breadth - first), 1))
        along, across = within // width, first + within % width
        return (along, across) if self.column_major else (across, along)

    @property
    def linear_idx(self) -> Any:
        """The number of the current tile."""
        return self._tile[0]

    @property
    def current_iter(self) -> Any:
        """How many tiles this worker has done."""
        return self._trip[0]

    @property
    def m_idx(self) -> Any:
        """The row of the current tile."""
        return self.coord(self._tile)[0]

    @property
    def n_idx(self) -> Any:
        """The column of the current tile."""
        return self.coord(self._tile)[1]

    def init(self, worker_id: Any) -> None:
        """Go to a worker's first tile."""
        self._tile.assign(worker_id)
        self._trip.assign(0)

    def next_tile(self) -> None:
        """Go on to the worker's next tile."""
        self._tile.assign(self._tile + self.num_workers)
        self._trip.assign(self._trip + 1)

    def valid(self) -> Any:
        """Whether there is a current tile."""
        return self._tile < self.rows * self.columns
