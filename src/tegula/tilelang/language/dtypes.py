"""The data types, under the module path that TileLang gives them."""

from typing import Any

from tegula.tilelang.frontend.dtypes import DataType, names

dtype = get_tvm_dtype = DataType
_all_dtypes = names()


def __getattr__(name: str) -> Any:
    if name == "_TORCH_DTYPE_TO_STR":  # private, but TileLang's own examples use it
        import torch

        return {
            value: str(value).removeprefix("torch.") for value in vars(torch).values() if type(value) is torch.dtype
        }
    if name in _all_dtypes:
        return DataType(name)
    raise AttributeError(f"there is no data type {name}")
