"""What the scheduler may do with a graph."""

from dataclasses import dataclass

from fuseline.target import Target


@dataclass(frozen=True)
class Policy:
    target: Target
    disabled: frozenset[str] = frozenset()  # kinds of fusion
    reorders_sums: bool = False  # a sum may be taken in an order that its shape alone does not fix
    reuses_memory: bool = True  # a result may replace a residual, and an image in row tiles gets no room
