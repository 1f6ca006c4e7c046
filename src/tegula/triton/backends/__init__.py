"""Where Triton keeps its back ends. Only the name of a target is here."""
