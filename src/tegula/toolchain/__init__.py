"""Finding and calling the host's compilers, NVRTC and the CUDA driver, and keeping what they build."""
