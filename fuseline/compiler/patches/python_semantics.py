"""Python that Dynamo would trace into something else than the interpreter runs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserved() -> Iterator[None]:
    yield
