"""The errors that Fuseline raises."""

import enum

from fuseline.native.constants import FIRST_REQUIREMENT, INDEX_OUT_OF_RANGE


class Error(Exception):
    """The base of every error that Fuseline raises."""


class Unsupported(Error):
    """Something would have to run in PyTorch, and `strict=True` forbids that."""


class SecondDerivativeError(Unsupported, RuntimeError):
    """A backward pass must run compiled code again, and cannot. Autograd's own errors are RuntimeErrors."""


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


class InvalidValueError(Error, RuntimeError):
    """An operand holds a value that its op refuses, for which eager raises RuntimeError."""


@enum.unique
class Requirement(enum.Enum):
    """What eager demands of an operand's values. Each has its own bit among a kernel's faults."""

    INPUT = "binary_cross_entropy: all elements of input should be between 0 and 1"
    TARGET = "binary_cross_entropy: all elements of target should be between 0 and 1"
    PROBABILITY = "bernoulli: every probability must be between 0 and 1"
    DEVIATION = "normal expects all elements of std >= 0.0"
    QUANTILE = "quantile() q values must be in the range [0, 1]"
    OFFSETS = "embedding_bag: offsets must start at 0, and must not decrease"
    ZERO_POINT = "`zero_point` must be between `quant_min` and `quant_max`"
    SORTER = "torch.searchsorted(): sorter index out of range"
    FILLER = "value cannot be converted to the tensor's type without overflow"
    WEIGHTS = "multinomial: probabilities must be finite and not negative, and their sum must not be zero"
    RANGE = "torch.histc: the range of the input is not finite"
    REPEATS = "repeats can not be negative"
    BINS = "bincount only supports 1-d non-negative integral inputs."
    LENGTHS = "`lengths` must be sorted in decreasing order, greater than 0, and at most the padded length"
    SAMPLES = "the hidden state must have one row for each packed sequence"

    @property
    def bit(self) -> int:
        return FIRST_REQUIREMENT << list(Requirement).index(self)


def fault_error(faults: int) -> Error:
    """The error for the bits of a kernel's faults."""
    for requirement in Requirement:  # first, as a refused value may go on to become a bad index
        if faults & requirement.bit:
            return InvalidValueError(requirement.value)
    if faults & INDEX_OUT_OF_RANGE:
        return IndexOutOfRangeError(
            "index out of range: an index is out of bounds for the dimension that it selects from"
        )
    return DivisionByZeroError("ZeroDivisionError: integer division by zero")
