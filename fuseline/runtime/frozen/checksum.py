"""Checksums of memory, in native code that keeps up with reading it."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from fuseline.runtime import host
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain

Span = tuple[int, int]  # an address, and a number of bytes

_SOURCE = """
using u64 = unsigned long;
struct Span { const char* start; long bytes; };
constexpr long LANES = 8, BLOCK = LANES * sizeof(u64);

// Without the high half of the product, a flipped sign would be undone by the next one.
static inline u64 mix(u64 word) {
  const unsigned __int128 product = (unsigned __int128)word * 0x9e3779b97f4a7c15ul;
  return u64(product) ^ u64(product >> 64);
}

static inline void absorb(u64* lanes, const char* block) {
#pragma GCC unroll 8
  for (long lane = 0; lane < LANES; ++lane) {
    u64 word;
    __builtin_memcpy(&word, block + lane * sizeof word, sizeof word);
    lanes[lane] = mix(lanes[lane] ^ word);
  }
}

extern "C" __attribute__((visibility("default")))
void checksums(const Span* spans, long count, u64* sums) {
  for (long at = 0; at < count; ++at) {
    auto [start, bytes] = spans[at];
    u64 lanes[LANES];
    for (long lane = 0; lane < LANES; ++lane) lanes[lane] = mix(~u64(lane));
    for (; bytes >= BLOCK; start += BLOCK, bytes -= BLOCK) {
      __builtin_prefetch(start + 32 * BLOCK);
      absorb(lanes, start);
    }
    char tail[BLOCK] = {};
    if (bytes) __builtin_memcpy(tail, start, bytes);
    absorb(lanes, tail);
    sums[at] = 0;
    for (u64 lane : lanes) sums[at] = mix(sums[at] ^ lane);
  }
}
"""
_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_long, ctypes.c_char_p)


@cache
def load() -> Any:
    return _Function(("checksums", libraries.library(_SOURCE, Toolchain.of(host.cpu())).result()))


def of(spans: Sequence[Span]) -> bytes:
    """Eight bytes for each span. The caller must know that their memory is alive."""
    table = struct.pack(f"{2 * len(spans)}q", *(word for span in spans for word in span))
    load()(table, len(spans), sums := ctypes.create_string_buffer(8 * len(spans)))
    return sums.raw
