"""On a GPU, makes one kernel of attention's backward pass, so that PyTorch's one call can stand in for it.

Before: [means of the rows] [other] [gradient of the queries] [other] [gradients of the keys and values]
After:  [others that they need] [means, queries, keys and values] [others that need them]
"""

from fuseline.ir.kernels import Nest
from fuseline.ir.origin import Origin
from fuseline.ir.rewrite import loads
from fuseline.ir.values import Attend
from fuseline.lowering.schedule.grouping import Group
from fuseline.target import Target

Phases = list[Group]


def join_attention_gradients(kernels: list[Phases], target: Target) -> list[Phases]:
    for means in [group for phases in kernels for group in phases if _holds_means(group, target)]:
        # The gradient of the values does not read the means, but it comes from the same op.
        ops = {origin for reader in means.after for origin in _backward_ops(reader)} & {*means.origins}
        gradients = {group for phases in kernels for group in phases if ops & _backward_ops(group)}
        kernels = _joined(kernels, means, gradients) or kernels
    return kernels


def _joined(kernels: list[Phases], means: Group, gradients: set[Group]) -> list[Phases] | None:
    """None if another kernel must run between them."""
    members = [position for position, phases in enumerate(kernels) if {means, *gradients} & {*phases}]
    first, last = members[0], members[-1]
    earlier, joined, later = kernels[:first], list[Group](), list[Phases]()
    delayed: set[Group] = set()
    for position, phases in enumerate(kernels[first : last + 1], first):
        needs = {producer for group in phases for producer in group.before}
        if position in members and needs & delayed:
            return None
        if position in members:
            joined += phases
        elif needs & {*joined, *delayed}:
            later.append(phases)
            delayed.update(phases)
        else:
            earlier.append(phases)
    if any(group.before & gradients for group in joined if group not in gradients):
        return None
    return [*earlier, sorted(joined, key=gradients.__contains__), *later, *kernels[last + 1 :]]


def _holds_means(group: Group, target: Target) -> bool:
    """Whether it computes the mean that the gradient of softmax subtracts in each row."""
    nest = group.work
    if not isinstance(nest, Nest) or nest.contracts or not nest.inner:
        return False
    written = {store.buffer for store in nest.stores if not target.is_cpu(store.buffer.device)}
    factors = (attend.factor for reader in group.after for attend in _gradient_sums(reader))
    return any(load.buffer in written for load in loads(factors))


def _gradient_sums(group: Group) -> list[Attend]:
    attends = group.work.attends if isinstance(group.work, Nest) else []
    return [attend for attend in attends if attend.kind == "exp"]


def _backward_ops(group: Group) -> set[Origin]:
    return {origin for origin in group.origins if "attention" in origin.op and _gradient_sums(group)}
