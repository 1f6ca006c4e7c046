"""The devices that kernels are compiled for."""
