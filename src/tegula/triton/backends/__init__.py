"""Where Triton lists its back ends. Libraries look here to see whether it can run at all."""

from types import SimpleNamespace

from tegula.triton.device import Driver

backends = {"nvidia": SimpleNamespace(driver=Driver)}
