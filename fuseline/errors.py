"""The errors that Fuseline raises."""


class Error(Exception):
    """The base of every error that Fuseline raises."""


class Unsupported(Error):
    """Something would have to run in PyTorch, and `strict=True` forbids that."""


class SecondDerivativeError(Unsupported, RuntimeError):
    """A compiled backward pass cannot be differentiated. Autograd's own errors are RuntimeErrors."""


class IndexOutOfRangeError(Error, IndexError, RuntimeError):
    """Eager raises IndexError for some ops and RuntimeError for others; this is both."""


class DivisionByZeroError(Error, RuntimeError):
    """An integer was divided by zero, for which eager raises RuntimeError."""


class OutOfMemoryError(Error, RuntimeError):
    """The system refused memory, for which eager raises RuntimeError."""

    @staticmethod
    def of(size: int) -> "OutOfMemoryError":
        """Batch-size finders know the error by the words that it starts with."""
        return OutOfMemoryError(f"DefaultCPUAllocator: can't allocate memory: Fuseline needs {size} bytes.")
