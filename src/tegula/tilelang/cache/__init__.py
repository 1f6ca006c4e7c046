"""The cache of compiled kernels."""

from tegula.tilelang.cache.kernel_cache import KernelCache
from tegula.tilelang.env import disable_cache, enable_cache, is_cache_enabled

clear_cache = KernelCache().clear_cache

__all__ = ["KernelCache", "clear_cache", "disable_cache", "enable_cache", "is_cache_enabled"]
