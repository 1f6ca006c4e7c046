import runpy

import pytest


@pytest.fixture
def load(tmp_path):
    """Save a module's source, as text or as the exact bytes, and give its globals."""

    def load(source, name="kernels.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return runpy.run_path(str(path))

    return load
