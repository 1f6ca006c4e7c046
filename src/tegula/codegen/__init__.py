"""Printing thread-level IR as C or CUDA C++, and the support code that the printed text calls."""
