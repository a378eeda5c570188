"""Picks the fastest way to take a phase, once for each kind of GPU and each power of two of the sizes."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
import triton
from triton.runtime.errors import OutOfResources

from fuseline.errors import Error
from fuseline.runtime.build import cache
from fuseline.runtime.triton.steps import Site, Step

log = logging.getLogger("fuseline.timing")

_KIND = "tuning"
_winners: dict[str, str] = {}  # by their paths in the cache, which may not be writable


def choose(site: Site, arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> Step:
    """The arguments must hold the phase's real inputs, as some may be indices. They are only read."""
    candidates = site.candidates()
    if len(candidates) == 1:
        return next(_fitting(site, candidates))[1]
    magnitudes = [size.bit_length() for size in site.sizes]
    setting = (site.executor.name, torch.__version__, triton.__version__, site.precision, magnitudes)
    key = cache.digest(site.module.source, repr(site.phase), repr(setting))
    path = str(cache.path(_KIND, key))
    if path not in _winners:
        winner = (cache.read(_KIND, key) or b"").decode()
        if winner not in candidates:
            if not site.executor.can_time():
                return next(_fitting(site, candidates))[1]
            winner = _fastest(site, candidates, arguments, owners)
            cache.write(_KIND, key, winner.encode())
        _winners[path] = winner
    # The shared memory that a tiling needs also depends on alignment, so even the winner may not fit.
    return next(_fitting(site, {_winners[path]: candidates[_winners[path]], **candidates}))[1]


def _fastest(
    site: Site,
    candidates: Mapping[str, Callable[[], Step]],
    arguments: Sequence[int],
    owners: Sequence[torch.Tensor],
) -> str:
    arguments, owners = list(arguments), list(owners)
    for at, pointer in enumerate(site.phase.pointers):
        if pointer.written:
            owners[at] = owners[at].new_zeros(site.evaluate(pointer.written), dtype=pointer.dtype)
            arguments[at] = owners[at].data_ptr()
    stream = site.executor.stream()
    times = {
        name: site.executor.time(partial(step, stream, arguments, owners))
        for name, step in _fitting(site, candidates)
    }
    log.info("tuned %s: %s", site.phase.functions[0].name, times)
    return min(times, key=times.__getitem__)


def _fitting(site: Site, candidates: Mapping[str, Callable[[], Step]]) -> Iterator[tuple[str, Step]]:
    """Builds the candidates one by one, and passes over those that the GPU is too small for."""
    fits = False
    for name, make in candidates.items():
        with contextlib.suppress(OutOfResources):
            yield name, make()
            fits = True
    if not fits:
        raise Error(f"{site.phase.functions[0].name} needs more resources than the {site.executor.name} has")
