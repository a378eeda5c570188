"""Random programs for Hypothesis: views, broadcasts, writes through aliases, types, reductions and matmuls.

Inputs are small whole numbers, NaNs and infinities, so most results are exact in any order of summation.
A result that is rounded never reaches a comparison, a narrow type or a product with an infinity.
"""

import contextlib
import random
import re
import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from harness import layouts, twin
from hypothesis import strategies as st

EXTENTS = (1, 2, 3, 4, 5, 6, 8, 9, 16, 17, 18, 32, 35)
LONG_EXTENTS = (130, 520, 2100)
FLOATS = (torch.float32, torch.float32, torch.float32, torch.float64)
OTHERS = (
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
LARGEST_EXACT, LARGEST_ROUNDED, MOST_ELEMENTS = 256, 64, 200_000

# In a step, x and y are tensors, d and e are dimensions of x, k is a small integer and t is a type.
ROWS = "(torch.arange({x}.shape[{d}]) * 5 + {k}) % {x}.shape[{d}]"
VIEWS = (
    *("{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.unsqueeze({d})"),
    *("{x}.squeeze({d})", "{x}.flatten({d})"),
    *("{x}.flatten(0, {d})", "{x}.unflatten({d}, (2, -1))"),
    *("{x}.unflatten({d}, (-1, 3))", "{x}.reshape({y}.shape)"),
    *("{x}.select({d}, {k})", "{x}[{k}:]", "{x}[..., :{k}]"),
    *("{x}[:, ::2]", "{x}[..., 1::3]", "{x}.chunk(2, {d})[-1]"),
    *("{x}.diagonal({k}, {d}, {e})", "{x}.unfold({d}, 3, 2)"),
    *("{x}.expand_as({y})", "{x}[None].expand(3, *{x}.shape)"),
)
MOVES = (
    *("{x}.contiguous()", "{x}.clone()", "{x}.flip({d})"),
    *("{x}.roll({k}, {d})", "{x}.roll({k})", "{x}.tril({k})"),
    *("torch.cat([{x}, {y}], {d})", "torch.cat([-{x}, {x}, {x}], {d})", "torch.stack([{x}, {y}], {d})"),
    *("F.pad({x}, ({k}, 2), value=1)", "F.pad({x}, (1, {k}, 2, 0))", "F.pad({x}, (2, 1), 'reflect')"),
    *("{x}.repeat_interleave(2, {d})", "{x}.tile(2)", f"{{x}}.index_select({{d}}, {ROWS})"),
    *("{x}[torch.arange({x}.shape[0]) // 2 - 1]", "{x} + torch.arange({x}.shape[-1]) % 3"),
)
ARITHMETIC = (
    *("{x} + {y}", "{x} - {y}", "{x} + {y}.reshape({x}.shape)", "{x} * {k}"),
    *("{k} - {x}", "{x}.abs()", "{x}.relu()"),
    *("torch.maximum({x}, {y})", "{x}.clamp(-2, 3)", "{x} + {x}.shape[{d}] % 4", "{x}.nan_to_num(1, 2, 3)"),
)
REDUCTIONS = (
    *("{x}.sum({d})", "{x}.sum({d}, keepdim=True)", "{x}.sum(({d}, {e}))", "{x}.sum()", "{x}.amax({d})"),
    *("{x}.amin(({d}, {e}), keepdim=True)", "{x} - {x}.amax({d}, keepdim=True)", "{x}.cumsum({d})"),
    *("F.max_pool1d({x}, 3, 2, 1)", f"{{x}}.index_add({{d}}, ({ROWS}) // 2, {{y}})"),
)
PRODUCTS = (
    *("{x} * {y}", "{x} * {y}.reshape({x}.shape)", "{x} @ {y}", "{x} @ {y}.mT", "{x}.mT @ {y}"),
    *("F.linear({x}, {y}, {y}[:, 0])", "F.conv1d({x}, {y}[..., :3], padding=1)"),
)
DECISIONS = (
    *("{x} > {y}", "{x} == {k}", "{x}.isnan()"),
    *("torch.where({x} < {k}, {x}, {y})", "{x}.masked_fill({y} > 0, {k})"),
    *("{x}.argmax({d})", "{x}.argmin()", "{x}.max({d})[1]"),
    *("{x}.cummax({d})[1]", "{x}.any({d})", "{x}.sort({d})[0]"),
    *("{x}.gather({d}, {y}.argmin({d}, keepdim=True))", "{x} // 3", "{x} % ({y}.abs() + 1)"),
    *("{x} ^ {y}", "~{x}"),
    *("{x}.scatter_add({d}, ({x} > 0).long(), {y})", "{x}.nan_to_num(0, 0, 0).abs().to({t})", "{x}.to({t})"),
)
ROUNDED = (
    *("{x}.tanh()", "{x}.sin()", "{x}.sigmoid()"),
    *("{x} / ({y}.abs() + 1)", "{x}.softmax({d})", "{x}.mean({d})"),
    *("{x} - {x}.mean(({d}, {e}), keepdim=True)", "F.layer_norm({x}, {x}.shape[-1:], eps=0.5)"),
    *("F.avg_pool1d({x}, 3, 2, 1)", "({x} @ {y}.mT / 8).softmax(-1) @ {y}"),
)
WRITES = (
    *("{x}.neg_()", "{x}.add_({y}.clone())", "{x}.copy_({y}.clone())"),
    *("{x}.fill_({k})", "{x}.sub_({x}.flip({d}))"),
    *("{x}.select({d}, {k}).add_(1)", "{x}[1:].copy_({x}[:-1].clone())"),
    *("{x}[..., ::2].mul_(2)", "{x}.relu_()"),
    f"{{x}}.index_add_({{d}}, {ROWS}, {{y}}.clone())",
    "{x}.index_fill_({d}, torch.arange(1), {k})",
)
FAMILIES = {
    VIEWS: 5,
    MOVES: 3,
    ARITHMETIC: 4,
    REDUCTIONS: 3,
    PRODUCTS: 4,
    DECISIONS: 3,
    ROUNDED: 2,
    WRITES: 3,
}


@dataclass
class Program:
    calls: list[list[torch.Tensor]] = field(repr=False)  # the inputs of each; all but the first are resized
    has_gradients: bool
    steps: list[str] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)

    def __repr__(self):
        inputs = [[(x.dtype, tuple(x.shape), x.stride()) for x in inputs] for inputs in self.calls]
        return f"{self.source}\n# gradients: {self.has_gradients}, inputs: {inputs}"

    def _repr_pretty_(self, printer, cycle):  # or Hypothesis prints every field
        printer.text(repr(self))

    @property
    def source(self):
        lines = [f"v{at} = {step}" for at, step in enumerate(self.steps, 3)]
        returned = ", ".join(f"v{at}" for at in self.outputs or range(3 + len(lines)))
        return "\n    ".join(["def program(v0, v1, v2):", *lines, f"return [{returned}]"])

    def function(self):
        exec(self.source, scope := {"torch": torch, "F": F})
        return scope["program"]


@st.composite
def programs(draw, longest=24):
    """A failure shrinks to fewer of the same steps."""
    return random_program(
        draw(st.integers(0, 2**32)), draw(st.sampled_from(range(min(6, longest), longest + 1)))
    )


def random_program(seed, length):
    draw = random.Random(seed)
    has_gradients = draw.random() < 0.2
    program, rounded = Program(_calls(draw, has_gradients), has_gradients), set()
    values = [list(map(twin, inputs)) for inputs in program.calls]
    for _ in range(40 * length):
        if len(program.steps) == length:
            break
        count = len(values[0])
        x, y = max(count - 1 - int(draw.expovariate(0.4)), draw.randrange(3)), draw.randrange(count)
        family = draw.choices(list(FAMILIES), FAMILIES.values())[0]
        template, rank = draw.choice(family), max(values[0][x].dim(), 1)
        dtype = draw.choice(FLOATS if has_gradients else FLOATS + OTHERS)
        choices = {"d": draw.randrange(rank), "e": draw.randrange(rank), "k": draw.randint(-2, 3), "t": dtype}
        operands = [x, y] if "{y}" in template else [x]
        is_rounded = family is ROUNDED or not rounded.isdisjoint(operands)
        if not all(_may_take(family, template, [each[at] for at in operands], is_rounded) for each in values):
            continue
        program.steps.append(template.format(x=f"v{x}", y=f"v{y}", **choices))
        results = _run(program)
        if results is None or not all(_is_tame(each[-1], is_rounded) for each in results):
            program.steps.pop()
            continue
        values = results
        if is_rounded:
            rounded |= {at for at, each in enumerate(values[0]) if torch._C._is_alias_of(each, values[0][-1])}
    last = len(values[0]) - 1
    unused = [at for at in range(3, last) if not any(f"v{at}" in step for step in program.steps)]
    program.outputs = list(dict.fromkeys([last, *unused[-6:], draw.randint(0, last)]))
    return program


def _calls(draw, has_gradients):
    shape = draw.choices(EXTENTS, k=draw.choice([1, 2, 2, 2, 3, 3]))
    if draw.random() < 0.25:
        shape[draw.randrange(len(shape))] = draw.choice((0, 0, *LONG_EXTENTS[: 4 - len(shape) // 3 * 3]))
    shapes = [shape, [extent + 6 * (extent > 1) for extent in shape]][: 1 + (draw.random() < 0.3)]
    dtypes = draw.choices(FLOATS if has_gradients or draw.random() < 0.5 else FLOATS + OTHERS, k=3)
    dtypes = dtypes if draw.random() < 0.4 else dtypes[:1] * 3
    kinds, has_specials = draw.choices([0, 0, 1, 2], k=3), not has_gradients and draw.random() < 0.3
    generator = torch.Generator().manual_seed(draw.getrandbits(32))

    def tensor(shape, dtype, kind):
        x = torch.randint(-2 * dtype.is_signed, 3, shape, generator=generator).to(dtype)
        for special in (torch.nan, torch.inf, -torch.inf) if has_specials and dtype.is_floating_point else ():
            x[torch.rand(shape, generator=generator) < 0.01] = special
        return [x, *layouts(x)][kind] if shape else x

    return [list(map(tensor, (each, each, each[1:]), dtypes, kinds)) for each in shapes]


def _may_take(family, template, operands, is_rounded):
    x = operands[0]
    if family is WRITES and (x.numel() > 1 and _may_overlap(x)):
        return False
    if family is DECISIONS and template == "{x}.to({t})":  # out of range, a float converts to anything
        return not x.is_floating_point()
    if "conv1d" in template and not operands[1].isfinite().all():  # eager multiplies padding only at times
        return False
    if re.search("@|linear|conv", template) and x.dtype != operands[1].dtype:  # eager allows it when empty
        return False
    if not is_rounded:
        is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in operands)
        return not (is_half and ("index_add" in template or "scatter_add" in template))
    is_wide = all(each.dtype in FLOATS for each in operands)
    meets_infinity = not all(each.isfinite().all() for each in operands) and "{y}" in template
    return is_wide and family is not DECISIONS and not meets_infinity


def _may_overlap(x):
    return (
        torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride()).unique().numel()
        < x.numel()
    )


def _run(program):
    """Every value of every call, or None if eager refuses the last step."""
    with (
        contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError),
        warnings.catch_warnings(action="ignore"),
    ):
        return [run(program.function(), inputs, program.has_gradients)[0] for inputs in program.calls]


def _is_tame(x, is_rounded):
    if x.numel() > MOST_ELEMENTS or x.dim() > 5:
        return False
    largest = x.double().nan_to_num(0, 0, 0).abs().max() if x.numel() else 0
    return bool(largest <= (LARGEST_ROUNDED if is_rounded else LARGEST_EXACT))


def run(function, inputs, has_gradients):
    """The results, the inputs afterwards, and the gradients of the first two inputs."""
    leaves = [twin(x).requires_grad_(has_gradients and at < 2) for at, x in enumerate(inputs)]
    results = function(*leaves)
    total = sum(each.sum() for each in results if each.requires_grad)
    gradients = (
        torch.autograd.grad(total, leaves[:2], materialize_grads=True) if torch.is_tensor(total) else ()
    )
    return [[each.detach() for each in part] for part in (results, leaves, gradients)]
