"""Numbers that Dynamo would trace with other values or types than Python and NumPy give them."""

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.compiler.patches import numpy_types


@contextmanager
def preserved() -> Iterator[None]:
    with numpy_types.corrected():
        yield
