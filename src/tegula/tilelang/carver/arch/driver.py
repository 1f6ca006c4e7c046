"""How much the device that kernels run on has."""

from tegula.runtime import calls, locate
from tegula.targets import SM_90, Gpu


def gpu() -> Gpu:
    """The architecture that kernels are compiled for. The CPU runs what sm_90 does."""
    return locate().target.gpu or SM_90


def get_num_sms(device_id: int = 0) -> int:
    """The number of multiprocessors, or on the CPU of threads."""
    return calls.multiprocessors(locate())


def get_max_dynamic_shared_size_bytes(device_id: int = 0) -> int:
    """The most shared memory that a block can have."""
    return gpu().shared_per_block
