"""The second front end: turns torch's ATen graphs into calls of the language. It knows no kernels."""

from tdsl.aten import (  # noqa: F401
    attention,
    cells,
    control,
    grouped,
    indexing,
    layers,
    ordering,
    pointwise,
    random,
    reductions,
    resampling,
    shapes,
    special,
)  # fmt: skip
