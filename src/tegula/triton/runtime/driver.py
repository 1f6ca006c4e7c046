"""`triton.runtime.driver.active` answers questions about the device."""

from types import SimpleNamespace

from tegula.triton.device import active

__all__ = ["active", "driver"]

driver = SimpleNamespace(active=active)
