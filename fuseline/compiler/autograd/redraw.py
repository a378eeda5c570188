"""Makes PyTorch's ops draw the random numbers that one call of a compiled graph drew."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import Graph
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuseline.compiler.autograd import randomness
from fuseline.compiler.rewrites import origins
from fuseline.errors import SecondDerivativeError
from fuseline.lowering.rules.random import SEEDS

States = Mapping[torch.device, torch.Tensor]  # of each device's generator


class Draws:
    """The random ops of a forward graph."""

    def __init__(self, graph: Graph) -> None:
        nodes = [node for node in graph.nodes if _is_random(node.target)]
        values = tree_leaves([node.meta["val"] for node in nodes])
        self._devices = {value.device for value in values if isinstance(value, torch.Tensor)}
        self._seeds = {node.args[1]: node.args[0] for node in nodes if node.target is SEEDS}
        calls = (origins.call_of(node) for node in nodes if node.target is not SEEDS)
        self._left_to_pytorch = {call.site for call in calls if call}

    def states(self) -> States:
        """A GPU's generator cannot be read while the caller records a CUDA graph."""
        return {
            device: _generator(device).get_state()
            for device in self._devices
            if device.type == "cpu" or not torch.cuda.is_current_stream_capturing()
        }

    @contextmanager
    def repeated(self, states: States, site: Callable[[], str | None]) -> Iterator[None]:
        """`site` tells which call of Dynamo's graph is running. The generators end as they were."""
        now, mode = self.states(), _Seeded(self._seeds, lambda: site() not in self._left_to_pytorch)
        if states.keys() != self._devices:
            raise _mismatch()
        _restore(states)
        try:
            with mode if self._seeds else nullcontext():
                yield
        finally:
            _restore(now)
        if mode.used != Counter(self._seeds):
            raise _mismatch()


class _Seeded(TorchDispatchMode):
    """Gives each random op the numbers of our formula for it."""

    supports_higher_order_operators = True

    def __init__(self, counts: Mapping[Any, Any], is_ours: Callable[[], bool]) -> None:
        super().__init__()
        self._counts, self._is_ours = counts, is_ours
        self._seeds: dict[torch.device, deque[torch.Tensor]] = {}
        self.used: Counter[torch.device] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (_is_random(func) and randomness.has_formula(func) and self._is_ours()):
            return func(*args, **kwargs)
        # PyTorch's own op gives the result's type and layout. Its draws are undone if ours replace them.
        before = {device: _generator(device).get_state() for device in self._counts}
        result = func(*args, **kwargs)

        def seed(device: torch.device) -> torch.Tensor:
            _restore(before)
            before.clear()
            return self._next_seed(device)

        randomness.overwrite(result, func, args, kwargs, seed)
        return result

    def _next_seed(self, device: torch.device) -> torch.Tensor:
        if device not in self._seeds:
            self._seeds[device] = deque(SEEDS(self._counts[device], device) if device in self._counts else ())
        if not self._seeds[device]:
            raise _mismatch()
        self.used[device] += 1
        return self._seeds[device].popleft()


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def _restore(states: States) -> None:
    for device, state in states.items():
        _generator(device).set_state(state)


def _mismatch() -> SecondDerivativeError:
    return SecondDerivativeError(
        "This backward pass must run compiled code again, and cannot repeat its random numbers. "
        "Call the original module or function for it."
    )
