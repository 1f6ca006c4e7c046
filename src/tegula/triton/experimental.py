"""Where Triton keeps Gluon. Importing it says why that is missing."""

raise ModuleNotFoundError(
    "Tegula does not support Gluon: write plain Triton, or TileLang for explicit layouts and schedules",
    name="triton.experimental",
)
