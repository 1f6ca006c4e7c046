"""Where Triton keeps Gluon."""
