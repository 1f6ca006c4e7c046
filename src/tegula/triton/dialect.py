"""Every rule that differs between the releases of Triton's language. `TEGULA_TRITON` chooses the release."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tegula import ir
from tegula.environment import TRITON, TRITON_RELEASES


@dataclass(frozen=True)
class Dialect:
    """The rules of one release. The defaults are those of 3.6."""

    version: str
    argument_types: tuple[ir.DType, ...] = (ir.INT32, ir.INT64, ir.UINT64)
    """An integer argument takes the first of these that holds its value."""
    weak_literals: bool = True
    """Whether a Python number in arithmetic takes the type of the tensor beside it."""
    float_division: str = "fast_div"
    """The operator for `/` on float32."""
    floored_remainder: bool = False
    """Whether float `%` takes the divisor's sign, rather than the dividend's."""
    shift_keeps_sign: bool = True
    """Whether `>>` fills a signed value with its sign, rather than with zeros."""
    returns_constants: bool = False
    """Whether a Python number that a function returns stays one, rather than becoming an int32 or a float32."""
    weak_arguments: bool = False
    """Whether a Python number is as weak in comparisons, `minimum`, `maximum`, `clamp`, `fma`, `fdiv` and `umulhi`."""
    keeps_bfloat16: bool = False
    """Whether `minimum`, `maximum`, `clamp` and the scans give bfloat16 for bfloat16, rather than float32."""
    widens_cumprod: bool = False
    """Whether `cumprod` of narrow integers gives 32 bits, as `cumsum` does."""
    widens_float8_division: bool = False
    """Whether `/` and `%` of 8-bit floats give float32, as those of 16-bit floats do."""
    orders_atomic_tiles: bool = False
    """Whether a tile of atomics acquires and releases for the whole program, as a scalar atomic does."""
    prints_hex_floats: bool = False
    """Whether `device_print` with `hex` shows a float as `0x1.8p+0`, rather than as its bits."""


TRITON_1 = Dialect(
    "1.1.2",
    argument_types=(ir.INT32, ir.UINT32, ir.INT64, ir.UINT64),
    weak_literals=False,
    float_division="div",
    floored_remainder=True,
    shift_keeps_sign=False,
)
DIALECTS = {
    "1": TRITON_1,
    "3.6": Dialect("3.6.0"),
    "3.7": Dialect("3.7.1", returns_constants=True),
    "3.8": Dialect("3.8.0", returns_constants=True),
    "3.9": Dialect(
        "3.9.0",
        returns_constants=True,
        weak_arguments=True,
        keeps_bfloat16=True,
        widens_cumprod=True,
        widens_float8_division=True,
        orders_atomic_tiles=True,
        prints_hex_floats=True,
    ),
}
_BUILT_WITH = {(2, 11): "3.6", (2, 13): "3.7", (2, 14): "3.8"}
"""The release that PyTorch requires, up to each version of it."""


def release_for(torch_version: str | None) -> str:
    """The release that a version of PyTorch was built with, and else the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", torch_version or "")[:2]))
    known = (release for last, release in _BUILT_WITH.items() if len(numbers) == 2 and numbers <= last)
    return next(known, TRITON_RELEASES[-1])


@functools.cache
def _installed_torch() -> str | None:
    """Its version, without the seconds that importing it takes."""
    try:
        spec = importlib.util.find_spec("torch")
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except (OSError, ValueError):
        return None
    found = re.search(r"^__version__ = ['\"](.*)['\"]", text, re.MULTILINE)
    return found[1] if found else None


def chosen() -> Dialect:
    """The dialect that the environment asks for. A kernel keeps the one under which it was defined."""
    release = os.environ.get(TRITON) or "3"
    if release not in TRITON_RELEASES:
        raise ValueError(f"{TRITON} must be one of {', '.join(TRITON_RELEASES)}, not {release!r}")
    return DIALECTS[release_for(_installed_torch()) if release == "3" else release]


def require_triton_1(module: str) -> None:
    """Refuse to import a module that only Triton 1.x has, unless that version is chosen."""
    if chosen() is not TRITON_1:
        raise ModuleNotFoundError(
            f"{module} belongs to Triton 1.x: set TEGULA_TRITON=1, or use `tegula run --triton 1`", name=module
        )
