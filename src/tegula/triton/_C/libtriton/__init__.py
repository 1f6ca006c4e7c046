"""The native library of Triton 1.x."""
