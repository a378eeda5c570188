"""Folds a fixed scale for each output channel, such as batch norm's, into the frozen weights before it.

    before:  t = contract(x, w for k);  y = (t - mean) * scale + bias
    after:   t = contract(x, w * scale for k)
             y = t + (bias - mean * scale)

Integer weights cannot take a scale. After their sums, all scales and shifts become one multiply-add.
"""

from collections.abc import Container
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.index import Axis, always_equal, row_major
from fuseline.ir.rewrite import Rewriter, at, loads, walk
from fuseline.ir.stages import Define, Graph, Stage, fixed_values, is_fixed
from fuseline.ir.values import Contract, Load, Op, Reduce, Value, op, unpadded
from fuseline.lowering.uses import seen_outside_kernels, uses_of


def fold_scales(graph: Graph) -> Graph:
    if not graph.signature.frozen:
        return graph
    uses, untouchable = uses_of(graph), seen_outside_kernels(graph) | graph.fixed
    # Fixed stages go first, as a weight will read scales that come later in the program.
    stages: dict[str, Stage] = {
        stage.name: stage for stage in sorted(graph.stages, key=lambda stage: stage.name not in graph.fixed)
    }
    for name, stage in stages.items():
        if isinstance(stage, Define) and name not in untouchable and len(uses[name]) == 1:
            ((first_seen, element),) = uses[name]
            reader = stages[first_seen.name]
            if isinstance(reader, Define) and (folded := _folded(stage, reader, element, graph.fixed)):
                stages[name], stages[reader.name] = folded
    return replace(graph, stages=tuple(stages.values()))


def _folded(
    total: Define, reader: Define, element: Load, fixed: Container[str]
) -> tuple[Define, Define] | None:
    if isinstance(total.value, Contract) and not total.value.dtype.is_floating_point:
        return total, _with_one_scale(reader, element, fixed)
    if (product := _product(total.value)) is None:
        return None
    weight = next((factor for factor in product.operands if _is_weight(factor, fixed)), None)
    dims = [dim for dim, axis in enumerate(total.axes) if weight and axis in weight.axes]
    if weight is None or not dims or len(element.position[dims[-1]].axes) != 1:
        return None
    (channel,) = element.position[dims[-1]].axes
    dims = [dim for dim in dims if channel in element.position[dim].axes]
    extents = [total.axes[dim].extent for dim in dims]
    top, scale, shift = _affine_chain(reader.value, element, channel, fixed)
    read = row_major((element.position[dim] for dim in dims), extents)
    if scale is None or sizes.product(extents) != channel.extent or not always_equal(read, channel.index):
        return None
    scale = at(scale, [channel], [row_major((total.axes[dim].index for dim in dims), extents)])
    left, right = (factor * scale if factor is weight else factor for factor in product.operands)
    scaled = product.replaced(left=left, right=right) if isinstance(product, Contract) else left * right
    scaled = Rewriter(done={product: scaled}).value(total.value)
    buffer = total.buffer.renamed(f"{total.name}_scaled")  # it no longer holds its op's result
    element = element.from_buffer(buffer)
    rest = Rewriter(done={top: element if shift is None else element + shift}).value(reader.value)
    return replace(total, buffer=buffer, value=scaled), replace(reader, value=rest)


def _with_one_scale(reader: Define, element: Load, fixed: Container[str]) -> Define:
    floats = (value for value in walk([reader.value]) if value.dtype.is_floating_point)
    start = next((value for value in floats if element in loads([value])), None)
    if start is None or len(element.position[-1].axes) != 1:
        return reader
    (channel,) = element.position[-1].axes
    for value in floats:  # a row's NaN, which `integer_products` adds, comes before the scales
        if isinstance(value, Op) and value.name == "add" and value.args[0] is start:
            start = start if channel in value.args[1].axes else value
    top, scale, shift = _affine_chain(reader.value, start, channel, fixed)
    if scale is None:
        return reader
    merged = start * scale if shift is None else op("muladd", start, scale, shift)
    return replace(reader, value=Rewriter(done={top: merged}).value(reader.value))


def _product(total: Value) -> Value | None:
    """For a sum of products, the value whose operands are the two factors."""
    if isinstance(total, Contract):
        return total
    if not isinstance(total, Reduce) or total.combiner != "add":
        return None
    _, term = unpadded(total.body)
    return term if isinstance(term, Op) and term.name == "mul" else None


def _is_weight(factor: Value, fixed: Container[str]) -> bool:
    """Whether a factor can take a scale. Half precision cannot, as it would have to be stored wider."""
    is_wide = any(load.dtype == factor.dtype for load in loads([factor]))
    return is_wide and factor.dtype.is_floating_point and is_fixed(factor, fixed)


def _affine_chain(
    root: Value, element: Value, channel: Axis, fixed: Container[str]
) -> tuple[Value, Value | None, Value | None]:
    """The largest `element * scale + shift` that is the element's only use, with its scale and shift."""
    values = walk([root])
    terms = {value for value in fixed_values(root, fixed) if value.axes <= {channel}}
    top: Value = element
    scale = shift = None
    while len(users := [value for value in values if top in value.operands]) == 1:
        (user,) = users
        others = [operand for operand in user.operands if operand is not top]
        if not isinstance(user, Op) or len(others) != 1 or others[0] not in terms:
            break
        (term,) = others
        if user.name == "mul":
            scale, shift = term if scale is None else scale * term, shift and shift * term
        elif user.name == "add" or (user.name == "sub" and user.args[0] is top):
            term = term if user.name == "add" else -term
            shift = term if shift is None else shift + term
        else:
            break
        top = user
    return top, scale, shift
