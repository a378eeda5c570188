"""Picks a phase's fastest candidate, once for each kind of GPU and each power of two of the sizes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
import triton
from triton.runtime.errors import OutOfResources

from fuseline.errors import Error
from fuseline.plan.expressions import evaluate
from fuseline.runtime.build import cache
from fuseline.runtime.triton.build import Variant
from fuseline.runtime.triton.executor import Executor, Unsuitable
from fuseline.runtime.triton.steps import Loaded, allocate
from fuseline.runtime.triton.variants import Choice, Site

log = logging.getLogger("fuseline.timing")

_KIND = "tuning"
_winners: dict[str, str] = {}  # by their paths in the cache, which may not be writable


class Tuner:
    def __init__(self, executor: Executor, site: Site) -> None:
        self.executor, self.site = executor, site

    def variants(self) -> list[Variant]:
        """What `choose` is going to need, so that it can be built ahead."""
        choices = self._preferred()[: None if self._must_time() else 1]
        return [variant for choice in choices for variant in choice.variants]

    def choose(self, arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> Loaded:
        """The arguments must hold the phase's real inputs, as some may be indices. They are only read."""
        if self._must_time() and (times := self._times(arguments, owners)):
            winner = _winners[self._path] = min(times, key=times.__getitem__)
            cache.write(_KIND, self._key, winner.encode())
        for _, loaded in self._fitting(self._preferred()):
            return loaded
        raise Error(f"{self.site.phase.name} needs more resources than the {self.executor.name} has")

    def _must_time(self) -> bool:
        return self._winner() is None and self.executor.can_time()

    def _preferred(self) -> list[Choice]:
        """The winner is first. Shared memory also depends on alignment, so even it may not fit."""
        winner = self._winner()
        return sorted(self.site.choices.values(), key=lambda choice: choice.candidate.name != winner)

    def _winner(self) -> str | None:
        choices = self.site.choices
        if len(choices) == 1:
            return next(iter(choices))
        if self._path not in _winners and (name := (cache.read(_KIND, self._key) or b"").decode()) in choices:
            _winners[self._path] = name
        return _winners.get(self._path)

    @cached_property
    def _key(self) -> str:
        site = self.site
        magnitudes = [size.bit_length() for size in site.sizes]
        setting = (self.executor.name, torch.__version__, triton.__version__, site.precision, magnitudes)
        return cache.digest(site.module.source, repr(site.phase), repr((setting, list(site.choices))))

    @cached_property
    def _path(self) -> str:
        return str(cache.path(_KIND, self._key))

    def _times(self, arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> dict[str, float]:
        site, arguments, owners = self.site, list(arguments), list(owners)
        written = dict(site.phase.written)
        for slot, (name, dtype) in enumerate(site.module.parameters):
            if name in written:
                owners[slot] = allocate(owners[slot], evaluate(written[name], site.symbols), dtype).zero_()
                arguments[slot] = owners[slot].data_ptr()
        stream, times = self.executor.stream(), {}
        for name, loaded in self._fitting(site.choices.values()):
            with suppress(Unsuitable, torch.OutOfMemoryError):
                times[name] = self.executor.time(
                    partial(loaded.step(site.symbols), stream, arguments, owners)
                )
        log.info("tuned %s: %s", site.phase.name, times)
        return times

    def _fitting(self, choices: Iterable[Choice]) -> Iterator[tuple[str, Loaded]]:
        """Loads the choices one by one, and skips those that the GPU is too small for."""
        for choice in choices:
            try:
                loaded = Loaded(self.executor, self.site.module, choice)
            except OutOfResources:
                continue
            yield choice.candidate.name, loaded
