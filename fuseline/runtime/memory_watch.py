"""Tells whether scattered bytes have changed. It is native code, in which their cache misses overlap."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial

from fuseline.runtime import native, toolchain

Span = tuple[int, int]  # an address, and a number of bytes

_SOURCE = """
struct Span { const char* start; long bytes; };
extern "C" __attribute__((visibility("default")))
bool unchanged(const Span* spans, long count, const char* saved) {
  for (long at = 0; at < count; saved += spans[at++].bytes) {
    if (at + 24 < count) __builtin_prefetch(spans[at + 24].start);
    if (__builtin_memcmp(spans[at].start, saved, spans[at].bytes)) return false;
  }
  return true;
}
"""
# It keeps the GIL: getting that back may take far longer than the comparison.
_Function = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_long, ctypes.c_char_p)


def read(spans: Sequence[Span]) -> bytes:
    return b"".join([ctypes.string_at(*span) for span in spans])


def watch(spans: Sequence[Span], saved: bytes) -> Callable[[], bool]:
    """Whether the spans still hold what `read` gave. The caller must know that their memory is alive."""
    if not spans:
        return lambda: True
    function = _Function(("unchanged", native.library(_SOURCE, ".", toolchain.host()).result()))
    table = struct.pack(f"{2 * len(spans)}q", *(word for span in spans for word in span))
    return partial(function, table, len(spans), saved)
