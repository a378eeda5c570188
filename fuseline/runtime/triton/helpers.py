"""What generated kernels call as `fl`: the IR's operations that Triton has no one name for."""

# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def positions(block, LENGTH: tl.constexpr, INDEX: tl.constexpr):
    return tl.cast(block, INDEX) * LENGTH + tl.arange(0, LENGTH)


@triton.jit
def tile_of(program, down, across):
    """The batch, row and column of a tile. Programs go through bands of 8 rows, to share operands in L2."""
    within = program % (down * across)
    top = within // (8 * across) * 8
    height = tl.minimum(down - top, 8)
    within = within % (8 * across)
    return program // (down * across), top + within % height, within // height


@triton.jit
def ceil_div(a, b):
    return (a + b - 1) // b


@triton.jit
def floor_div(a, b):
    """Nothing negative is ever divided: Triton assumes so of consecutive numbers, and shares results."""
    sign = a >> (a.dtype.primitive_bitwidth - 1)
    return ((a ^ sign) // b) ^ sign


@triton.jit
def floor_mod(a, b):
    return a - floor_div(a, b) * b


@triton.jit
def checked(index, bound, live, WRAPS: tl.constexpr, INDEX: tl.constexpr):
    """An index from data. One out of range is a fault, and becomes 0 so that no access strays."""
    if WRAPS:
        index = tl.where(index < 0, index + bound, index)
    is_valid = (index >= 0) & (index < bound)
    tl.device_assert(is_valid | ~live, "index out of range")
    return tl.where(is_valid, index, 0).to(INDEX)


@triton.jit
def require_divisor(is_nonzero):
    """Eager raises for a zero divisor on the CPU alone, so only the interpreter gives this a meaning."""
    pass


@triton.jit
def require(x, holds, fault, live):
    tl.device_assert((holds != 0) | ~live, "an operand holds a value that its op refuses")
    return x


@triton.jit
def magnitude(x):
    """Unsigned, so that the smallest integer has one too."""
    if x.dtype == tl.int32:
        return tl.abs(x).to(tl.uint32)
    else:
        return tl.abs(x).to(tl.uint64)


@triton.jit
def quotient(a, b, live):
    require_divisor((b != 0) | ~live)
    whole = (magnitude(a) // magnitude(tl.where(b == 0, 1, b))).to(a.dtype)
    return tl.where((a < 0) != (b < 0), -whole, whole)


@triton.jit
def remainder(a, b, live):
    return a - quotient(a, b, live) * b


@triton.jit
def power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = tl.full(base.shape, 1, base.dtype)
    square, bits = base, exponent
    for _ in range(base.dtype.primitive_bitwidth - 1):
        result = tl.where((bits & 1) != 0, result * square, result)
        square, bits = square * square, bits >> 1
    return tl.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


@triton.jit
def recurrence(degree, first, a, b, c, d, e, live):
    """The factors vary with no more than `first` does."""
    degree, latest = tl.broadcast(tl.where(live, degree, 0), first)
    earlier, step = tl.full(latest.shape, 1, latest.dtype), tl.full((), 1, tl.int64)
    is_open = (degree > 1) & (latest == latest)
    while tl.max(is_open.to(tl.int32) + tl.zeros([1], tl.int32)) != 0:
        k = step.to(latest.dtype)
        following = ((a + b * k) * latest - (c + d * k) * earlier) / (1 + e * k)
        earlier, latest, step = latest, tl.where(is_open, following, latest), step + 1
        is_open = (step.to(latest.dtype) < degree) & (latest == latest)
    return tl.where(degree > 0, latest, (degree == 0).to(latest.dtype))


@triton.jit
def shift_left(x, by):
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return tl.where((by < 0) | (by > last), 0, x << (by & last))


@triton.jit
def shift_right(x, by):
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where((by < 0) | (by > last), last, by)


@triton.jit
def random_bits(counter, key0, key1, key2, key3):
    halfway = _scramble(_scramble(counter.to(tl.uint32), key0, 0x9E3779B1, 16), key1, 0x6A09E667, 15)
    return (_scramble(_scramble(halfway, key2, 0xBB67AE85, 13), key3, 0x3C6EF373, 16) + halfway).to(tl.int32)


@triton.jit
def _scramble(x, key, FACTOR: tl.constexpr, SHIFT: tl.constexpr):
    mixed = (x ^ key.to(tl.uint32)) * tl.full((), FACTOR, tl.uint32)
    return mixed ^ (mixed >> SHIFT)


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def mul(a, b):
    return a * b


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def logaddexp(a, b):
    gap = tl.where(a == b, 0.0, tl.abs(a - b))  # equal infinities have none
    return maximum(a, b) + libdevice.log1p(libdevice.exp(-gap))


@triton.jit
def atomic_add(pointer, value, live):
    tl.atomic_add(pointer, value, live, sem="relaxed")


# Triton's atomics compare floats by their bits, so a NaN wins only if it has the right sign. One
# that loses, as the new element or as the old, is put back with that sign.
@triton.jit
def atomic_maximum(pointer, value, live):
    old = tl.atomic_max(pointer, value, live, sem="relaxed")
    if value.dtype.is_floating():
        tl.atomic_max(pointer, _nan(value, 0), ((old != old) | (value != value)) & live, sem="relaxed")


@triton.jit
def atomic_minimum(pointer, value, live):
    old = tl.atomic_min(pointer, value, live, sem="relaxed")
    if value.dtype.is_floating():
        tl.atomic_min(pointer, _nan(value, 1), ((old != old) | (value != value)) & live, sem="relaxed")


@triton.jit
def _nan(like, SIGN: tl.constexpr):
    if like.dtype == tl.float32:
        bits = tl.full(like.shape, 2**31 - 1 - SIGN * 2**31, tl.int32)
    else:
        bits = tl.full(like.shape, 2**63 - 1 - SIGN * 2**63, tl.int64)
    return bits.to(like.dtype, bitcast=True)
