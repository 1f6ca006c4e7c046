"""The machinery behind `triton.language`: it walks a kernel's syntax tree and builds tile IR."""
