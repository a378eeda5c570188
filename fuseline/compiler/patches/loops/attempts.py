"""What one attempt to trace a frame has done about its loops, and how it gives way to the next."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator

from fuseline.compiler import logs
from fuseline.compiler.patches.python import nodes
from fuseline.compiler.patches.python.graph_breaks import Site
from fuseline.runtime.tensor_memory import storage_id

PEELED, UNROLLED = 1, 2  # how far a site has retreated

Sites = frozenset[Site]  # the instructions that made a sequence


class NotALoopError(Exception):
    """One pass through the body does not tell what all of them do. The message says why."""


@dataclass
class OpenLoop:
    """A loop whose body is being traced."""

    counter: Any  # a symbol
    # Each tensor that the body has used, with its version and its layout at the first use.
    seen: dict[int, tuple[torch.Tensor, int, tuple[Any, ...]]] = field(default_factory=dict)

    def note(self, operands: Any) -> None:
        for tensor in nodes.tensors_in(operands):
            self.seen.setdefault(id(tensor), (tensor, tensor._version, (*tensor.shape, *tensor.stride())))


@dataclass
class Attempt:
    open_loops: list[OpenLoop] = field(default_factory=list)
    scanned: set[Site] = field(default_factory=set)
    has_retreated: bool = False  # Dynamo may swallow the exception
    _watched: list[tuple[Sites, torch.Tensor, int]] = field(default_factory=list)
    _confined: dict[int | None, Sites] = field(default_factory=dict)  # by storage

    @staticmethod
    def of(output: Any) -> "Attempt":
        return vars(output).get("loop_attempt") or vars(output).setdefault("loop_attempt", Attempt())

    def watch(self, sites: Sites, tensors: Iterable[torch.Tensor]) -> None:
        """In eager these share memory with others, and here they do not. So nothing may write to them."""
        self._watched += ((sites, tensor, tensor._version) for tensor in tensors)

    def confine(self, sites: Sites, tensors: Iterable[torch.Tensor]) -> None:
        """Nor may these leave the graph, beyond which nobody watches."""
        self._confined |= dict.fromkeys(map(storage_id, tensors), sites)

    def check(self, results: Iterable[torch.Tensor]) -> None:
        for sites, tensor, version in self._watched:
            if tensor._version != version:
                retreat(sites, cause="a tensor is written that shares memory with one of its results")
        for storage in self._confined.keys() & map(storage_id, results):
            retreat(self._confined[storage], cause="a view that it has made leaves the graph")


def retreats(tx: Any) -> dict[Site, int]:
    return vars(tx.speculation_log).setdefault("loop_retreats", {})  # it outlives an attempt


def retreat(sites: Sites, level: int = UNROLLED, *, cause: object) -> NoReturn:
    tx: Any = InstructionTranslator.current_tx()
    retreats(tx).update(dict.fromkeys(sites, level))
    for code, _ in sites:
        outcome = "has its first step apart" if level == PEELED else "is unrolled"
        logs.logger("graph").info("a loop of %s %s: %s", code.co_qualname, outcome, cause)
    Attempt.of(tx.output).has_retreated = True
    tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason="a loop cannot be traced as a scan")
