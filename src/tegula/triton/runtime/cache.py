"""Triton's cache manager, for libraries that subclass it on import. Tegula has a cache of its own."""


class FileCacheManager:
    """A base class only: Tegula never makes one, and ignores `TRITON_CACHE_MANAGER`."""
