"""Where Triton keeps its native code. Only the queries of Triton 1.x are here."""
