"""Fusion: a pure function from two nests to one, or to the reason why not.

One nest, the guest, is rewritten over the axes of the other, the host. A buffer that both touch says
how: the guest's axes are solved for so that the two addresses agree. The result is right if each
value that passes between them is then read at the very address where it is written.
"""

from collections.abc import Iterator, Mapping, Sequence

from fuseline.ir import sizes
from fuseline.ir.attention import can_share_a_nest, spreads_statistics
from fuseline.ir.buffers import coordinates, nesting_order
from fuseline.ir.convolution import dilation_of, roles_of
from fuseline.ir.formats import GroupFormat
from fuseline.ir.index import (
    MOST_DIVISIONS,
    Axis,
    Index,
    always_equal,
    flat_index,
    row_major,
    substitute,
    unravel,
    volume,
)
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import MOST_VALUES, Rewriter, can_fault
from fuseline.ir.routing import right_operand, route_of
from fuseline.ir.values import Contract, Load, Value
from fuseline.native.constants import GEMM_MAX_PRODUCTS

MOST_BUFFERS = 48


def fuse(first: Nest, second: Nest, in_place: Mapping[str, str]) -> Nest | str:
    """Both nests as one. `second` may read what `first` writes, but not the other way round.

    `in_place` maps the new contents of each mutated input to that input.
    """
    if first.inner and second.inner and (first.attends or second.attends):
        fused = _with_shared_weights(first, second)
        return (
            (_hazard(fused, in_place) or fused)
            if fused
            else "attention has loops of its own, over blocks of scores"
        )
    if first.inner and second.inner and bool(first.contracts) != bool(second.contracts):
        return "a matmul computes tiles, not whole rows"
    products = first.contracts + second.contracts
    if first.inner and second.inner and any(product.algorithm == "winograd" for product in products):
        return "a Winograd convolution has tiles of its own"
    reason = "their loops do not match"
    for moved_first, moved_second in _alignments(first, second):
        fused = _joined(moved_first, moved_second)
        if fused is None:
            reason = "one reads elements that the other computes at other points"
        elif fused.partial_sums and not _can_hold_partial_sums(fused):
            reason = "a sum down columns cannot join the attention or the reduction that computes its terms"
        elif fused.attends and spreads_statistics(fused):
            reason = "attention finishes the statistics of its rows apart from their columns"
        elif fused.attends or _is_matrix_product(fused):
            return _hazard(fused, in_place) or fused
    return reason


def too_costly(fused: Nest) -> str | None:
    """Why a legal fusion would not pay."""
    if len(fused.values) > MOST_VALUES:
        return "the kernel would be too long"
    if any(index.divisions > MOST_DIVISIONS for index in fused.indices):
        return "the kernel's indices would be too long"
    if len({load.buffer for load in fused.loads}) > MOST_BUFFERS:
        return "the kernel would read too many buffers at once"
    contracts = [] if fused.attends else fused.contracts
    if len(contracts) > GEMM_MAX_PRODUCTS:
        return "the kernel would hold too many matmuls"
    if len({product.left for product in contracts}) > 1 and len({product.right for product in contracts}) > 1:
        return "the matmuls share no operand"
    if any(product.algorithm != "winograd" and _scatters_filters(product, fused) for product in contracts):
        return "the kernel would scatter the filters' gradient, tap by tap"
    if any(_scatters_pixels(product, fused) for product in contracts):
        return "the kernel would scatter a convolution's pixels, one by one"
    return None


def _scatters_pixels(product: Contract, nest: Nest) -> bool:
    """Whether neighbours in memory belong to different phases, or to different lattices of a dilation."""
    if (roles := roles_of(product, nest.outer)) is None:
        return False
    interleaved = roles.phases
    if (
        product.algorithm == "winograd"
        and dilation_of(product.left, roles.positions[-1], roles.taps[-1]) != 1
    ):
        interleaved = roles.positions
    return any(1 in map(store.address.coefficient, interleaved) for store in nest.stores)


def _scatters_filters(product: Contract, nest: Nest) -> bool:
    roles = roles_of(product, nest.outer)
    if roles is None or not roles.is_gradient:
        return False
    channels = (roles.source, roles.target)
    return any(1 not in map(store.address.coefficient, channels) for store in nest.stores)


def streamed_loads(nest: Nest) -> list[Load]:
    """The loads that a sibling would gain from sharing: not those of a bias or a scale."""
    if nest.contracts:
        return [load for load in nest.loads if load.axes.issuperset(nest.inner)]
    return [load for load in nest.loads if load.axes.issuperset(nest.outer + nest.inner)]


def _with_shared_weights(first: Nest, second: Nest) -> Nest | None:
    """Joins attention with the statistics of its scores, or the gradients of its keys and values."""
    if not (first.attends and second.attends and can_share_a_nest(first.attends + second.attends)):
        return None
    outers = {nest.outer for nest in (first, second) if not nest.attends[0].is_statistic} or {first.outer}
    if (
        len(outers) > 1
        or (first.outer[:-1], first.inner) != (second.outer[:-1], second.inner)
        or {store.buffer for store in first.stores} & {load.buffer for load in second.loads}
    ):
        return None
    return Nest(outers.pop(), first.inner, (), first.stores + second.stores)


def _alignments(first: Nest, second: Nest) -> Iterator[tuple[Nest, Nest]]:
    """The two nests over common axes, in each way that a shared buffer suggests."""
    if first.inner or not second.inner:
        yield from ((first, moved) for moved in _placements(second, first))
    if second.inner or not first.inner:
        yield from ((moved, second) for moved in _placements(first, second))


def _placements(guest: Nest, host: Nest) -> Iterator[Nest]:
    for ours, theirs in _links(guest, host):
        if (moves := _solve(ours, theirs)) is None:
            continue
        if guest.inner:
            outer = _completed(moves, guest.outer, host.outer, theirs)
            inner = _completed(moves, guest.inner, host.inner, theirs)
            if outer is not None and inner is not None and _keeps_rows(guest, host, outer | inner):
                yield guest.rewritten(host.outer, host.inner, outer | inner)
            continue
        # Attention's statistics are the same in every column.
        spanned = host.outer[:-1] if host.attends and host.outer[-1] not in theirs.axes else host.outer
        if (
            theirs.axes.issubset(spanned)
            and (rows := _completed(moves, guest.outer, spanned, theirs)) is not None
        ):
            yield guest.rewritten(host.outer, host.inner, rows)
        elif host.inner and not host.contracts:
            points = _completed(moves, guest.outer, host.outer + host.inner, theirs)
            if points is not None:
                yield Nest(host.outer, host.inner, guest.rewritten(host.outer, host.inner, points).stores, ())


def _links(guest: Nest, host: Nest) -> list[tuple[Index, Index]]:
    """Pairs of addresses in one buffer, the most telling first. The host's visits no element twice."""
    theirs = [(store.buffer, store.address) for store in host.stores]
    theirs += [(load.buffer, load.address) for load in host.loads if not load.guard and _layout(load.address)]
    ours = [(store.buffer, store.address) for store in guest.stores]
    ours += [(load.buffer, load.address) for load in guest.loads if not load.guard]
    pairs = dict.fromkeys((a, b) for buffer, a in ours for other, b in theirs if buffer is other)
    return sorted(pairs, key=lambda pair: -sizes.estimate(volume(pair[0].axes)))[:4]


def _layout(address: Index) -> tuple[tuple[sizes.Size, ...], tuple[sizes.Size, ...]] | None:
    """The extents and strides of an address that visits no element twice."""
    if not address.is_affine:
        return None
    extents = tuple(axis.extent for axis, _ in address.terms)  # type: ignore[union-attr]
    strides = tuple(stride for _, stride in address.terms)
    return None if nesting_order(extents, strides) is None else (extents, strides)


def _solve(ours: Index, theirs: Index) -> dict[Axis, Index] | None:
    """The axes of `ours`, one to one from those of `theirs`, such that the two addresses are equal."""
    layout = _layout(ours)
    if layout is None or volume(ours.axes) != volume(theirs.axes):
        return None
    if ours is theirs:  # with symbolic strides, the divisions below need not cancel
        return {axis: axis.index for axis in ours.axes}
    found = coordinates(theirs - ours.offset, *layout)
    moves: dict[Axis, Index] = dict(zip(dict(ours.terms), found, strict=True))  # type: ignore[arg-type]
    is_exact = all(map(Index.within, found, layout[0])) and always_equal(substitute(ours, moves), theirs)
    return moves if is_exact else None


def _completed(
    moves: Mapping[Axis, Index], ours: Sequence[Axis], theirs: Sequence[Axis], link: Index
) -> dict[Axis, Index] | None:
    """The moves of `ours`, with the axes that the link leaves open paired in order, as by a reshape."""
    open_ours = [axis for axis in ours if axis not in moves]
    open_theirs = [axis for axis in theirs if axis not in link.axes]
    if volume(ours) != volume(theirs) or volume(open_ours) != volume(open_theirs):
        return None
    position = unravel(flat_index(open_theirs), (axis.extent for axis in open_ours))
    return {axis: moves[axis] for axis in ours if axis in moves} | dict(zip(open_ours, position, strict=True))


def _keeps_rows(guest: Nest, host: Nest, moves: Mapping[Axis, Index]) -> bool:
    if not all(moves[axis].axes.issubset(host.outer) for axis in guest.outer):
        return False
    order = row_major((moves[axis] for axis in guest.inner), (axis.extent for axis in guest.inner))
    return not guest.is_sequential or always_equal(order, flat_index(host.inner))


def _joined(first: Nest, second: Nest) -> Nest | None:
    """Two nests over the same axes as one, with the first's values in place of loads of them."""
    written = {store.buffer: store for store in first.stores}
    passed = [load for load in second.loads if load.buffer in written]
    if not all(always_equal(load.address, written[load.buffer].address) for load in passed):
        return None
    if any(written[load.buffer].combiner for load in passed):
        return None

    def forwarded(load: Load) -> Value:
        return written[load.buffer].value if load.buffer in written else load

    rewriter = Rewriter(replace_load=forwarded)
    element_stores = first.element_stores + tuple(
        store.rewritten(rewriter) for store in second.element_stores
    )
    row_stores = first.row_stores + tuple(store.rewritten(rewriter) for store in second.row_stores)
    return Nest(first.outer, first.inner, element_stores, row_stores)


def _can_hold_partial_sums(nest: Nest) -> bool:
    """Partial sums cannot add the results of attention or of a window, which have their own loops."""
    is_by_row = any(store in nest.row_stores for store in nest.partial_sums)
    return not nest.attends and not (is_by_row and nest.inner and not nest.contracts)


def _is_matrix_product(nest: Nest) -> bool:
    """Whether its contractions, if any, still have a row operand and a column operand of one type."""
    kinds = {(product.dtype, product.algorithm, route_of(product)) for product in nest.contracts}
    is_alike = len(kinds) <= 1 and _are_in_step(nest.contracts)
    if any(route and (nest.partial_sums or not route.value.axes <= {nest.outer[-2]}) for *_, route in kinds):
        return False
    return is_alike and all(
        nest.outer[-1] not in product.left.axes and nest.outer[-2] not in right_operand(product).axes
        for product in nest.contracts
    )


def _are_in_step(products: Sequence[Contract]) -> bool:
    """Products of the staged driver must share their left operand, and have panels of one kind."""
    formats = filter(None, (product.right_format for product in products))
    is_staged = any(isinstance(format, GroupFormat) or format.interleave > 1 for format in formats)
    is_staged = is_staged or any(product.algorithm == "rounded" for product in products)
    kinds = {(product.left, product.right_format, product.algorithm) for product in products}
    return not is_staged or len(kinds) == 1


def _hazard(nest: Nest, in_place: Mapping[str, str]) -> str | None:
    for store in nest.stores:
        if (old := in_place.get(store.buffer.name)) is None:
            continue
        if any(
            load.buffer.name == old and not always_equal(load.address, store.address) for load in nest.loads
        ):
            return "it would overwrite elements that are still to be read"
        if can_fault(nest.values):
            return "a bad index would leave an input half overwritten"
    return None
