"""Random programs: views, writes through aliases, types, reductions, matmuls, layers and their gradients.

Inputs and weights are small whole numbers, NaNs and infinities, so most results are exact in any order of
summation. A step that rounds is run again in eager with noise in its result and in its gradient. A program
keeps only the steps that leave it insensitive to this noise, so no tie or cancelling sum can fail it.
"""

import contextlib
import copy
import random
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from harness import layouts, onednn, twin
from torch import nn

EXTENTS = (1, 2, 3, 4, 5, 6, 8, 9, 16, 17, 18, 32, 35)
LONG_EXTENTS = (130, 520, 2100)
CHANNELS, SIDES = (1, 3, 4, 6, 8, 12, 16, 17, 24, 32, 32, 48), (1, 2, 4, 5, 7, 8, 8, 12, 13, 16, 18)
FLOATS = (torch.float32, torch.float32, torch.float32, torch.float64)
HALVES = (torch.float16, torch.bfloat16)
OTHERS = (*HALVES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
LARGEST_WHOLE, LARGEST_ROUNDED, MOST_ELEMENTS = 256, 64, 200_000
TOLERANCE, NOISE = 2e-4, 4e-6  # of one more than a tensor's largest magnitude

# In a step, x and y are tensors, d and e are dimensions of x, k is a small integer and t is a type.
# For layers, c is the length of x's second dimension and w that of its last. Then n is a number of
# channels, g is a factor of c, and s is a stride. Each `nn.Layer(...)` becomes a submodule.
ROWS = "(torch.arange({x}.shape[{d}]) * 5 + {k}) % {x}.shape[{d}]"
VIEWS = (
    *("{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.unsqueeze({d})"),
    *("{x}.squeeze({d})", "{x}.flatten({d})"),
    *("{x}.flatten(0, {d})", "{x}.unflatten({d}, (2, -1))"),
    *("{x}.unflatten({d}, (-1, 3))", "{x}.reshape({y}.shape)"),
    *("{x}.select({d}, {k})", "{x}[{k}:]", "{x}[..., :{k}]"),
    *("{x}[:, ::2]", "{x}[..., 1::3]", "{x}.chunk(2, {d})[-1]", "{x}.chunk(3, {d})[1]"),
    *("{x}.diagonal({k}, {d}, {e})", "{x}.unfold({d}, 3, 2)"),
    *("{x}.expand_as({y})", "{x}[None].expand(3, *{x}.shape)"),
)
MOVES = (
    *("{x}.contiguous()", "{x}.clone()", "{x}.flip({d})"),
    *("{x}.roll({k}, {d})", "{x}.roll({k})", "{x}.tril({k})"),
    *("F.pad({x}, ({k}, 2), value=1)", "F.pad({x}, (1, {k}, 2, 0))", "F.pad({x}, (2, 1), 'reflect')"),
    *("{x}.repeat_interleave(2, {d})", "{x}.tile(2)", f"{{x}}.index_select({{d}}, {ROWS})"),
    *("{x}[torch.arange({x}.shape[0]) // 2 - 1]", "{x} + torch.arange({x}.shape[-1]) % 3"),
)
JOINS = (
    *("torch.cat([{x}, {y}], {d})", "torch.cat([{y}, {x}], 1)", "torch.cat([{x}, {y}.relu(), {x}], 1)"),
    *("torch.cat([-{x}, {x}, {x}], {d})", "torch.stack([{x}, {y}], {d})"),
    *("torch.cat({x}.chunk(2, {d})[::-1], {d})", "torch.cat({x}.chunk(3, {d}), {e})"),
    *("torch.sub(*{x}.chunk(2, {d}))", "{x}.chunk(2, 1)[0]", "torch.cat({x}.split(2, {d})[-10::2], {d})"),
)
SHUFFLES = (
    "{x}.unflatten(1, ({g}, -1)).transpose(1, 2).flatten(1, 2)",
    "{x}.unflatten({d}, (-1, 2)).transpose({d}, {d} + 1).reshape({x}.shape)",
    *("{x}.transpose({d}, {e}).reshape({x}.shape)", "{x}.contiguous(memory_format=torch.channels_last)"),
    *("F.pixel_shuffle({x}, 2)", "F.pixel_unshuffle({x}, 2)", "F.channel_shuffle({x}, {g})"),
    "F.interpolate({x}, scale_factor=2)",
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
    *("nn.Linear({w}, {n})({x})", "{x} + nn.Linear({w}, {w})({x}).relu()"),
    *("torch.cat([{x}, nn.Linear({w}, {n})({x})], -1)", "nn.Conv1d({c}, {n}, 3, {s}, 1)({x})"),
)
LAYERS = (
    *("nn.Conv2d({c}, {n}, 1, {s})({x})", "nn.Conv2d({c}, {n}, 3, 2, 1)({x}).relu()"),
    *("nn.Conv2d({c}, {c}, 3, {s}, 1, groups={c})({x})", "nn.Conv2d({c}, {c}, 1, groups={g})({x})"),
    *("nn.Conv2d({c}, {n}, [1, 3], 1, [0, 2], 2)({x})", "nn.Conv2d({c}, {n}, 5, {s}, 2, bias=False)({x})"),
    *("nn.ConvTranspose2d({c}, {n}, 2, 2)({x})", "nn.ConvTranspose2d({c}, {n}, 3, 2, 1, 1)({x})"),
    *("torch.cat([{x}, nn.Conv2d({c}, {n}, 1)({x}).relu()], 1)", "nn.Conv3d({c}, {n}, 2, {s}, 1)({x})"),
    *("F.max_pool2d({x}, 3, {s}, 1)", "F.max_pool2d({x}, 2, ceil_mode=True)", "F.avg_pool2d({x}, 2) * 4"),
    *("F.adaptive_max_pool2d({x}, 3)", "nn.PReLU({c})({x})"),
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
    *("{x}.tanh()", "{x}.sin()", "{x}.sigmoid()", "F.gelu({x})"),
    *("{x} / ({y}.abs() + 1)", "{x}.softmax({d})", "{x}.mean({d})"),
    *("{x} - {x}.mean(({d}, {e}), keepdim=True)", "F.layer_norm({x}, {x}.shape[-1:], eps=0.5)"),
    *("F.avg_pool1d({x}, 3, 2, 1)", "({x} @ {y}.mT / 8).softmax(-1) @ {y}"),
    *("F.scaled_dot_product_attention({x}, {y}, {y}, is_causal={s} > 1)", "nn.Linear({w}, {n})({x}.tanh())"),
    *("nn.LayerNorm({w}, 0.5)({x})", "nn.RMSNorm({w}, 0.5)({x})", "nn.BatchNorm1d({c}, 0.5)({x})"),
)
ROUNDED_LAYERS = (  # a 3x3 convolution of stride 1 may use Winograd's algorithm
    *("nn.Conv2d({c}, {n}, 3, 1, 1)({x})", "(nn.Conv2d({c}, {n}, 3)({x}) + 0.5).relu()"),
    *("nn.Conv2d({c}, {c}, 3, 1, 1, groups={g})({x}) + {x}", "nn.ConvTranspose2d({c}, {n}, 3, 1, 1)({x})"),
    *("torch.cat([{x}, nn.Conv2d({c}, {n}, 3, 1, 1)({x})], 1)", "nn.BatchNorm2d({c}, 0.5)({x})"),
    "nn.BatchNorm2d({n}, 0.5)(nn.Conv2d({c}, {n}, 3, {s}, 1)({x}))",
    *("nn.GroupNorm({g}, {c}, 0.5)({x})", "nn.InstanceNorm2d({c}, 0.5, affine=True)({x})"),
    *("F.avg_pool2d({x}, 3, {s}, 1)", "F.adaptive_avg_pool2d({x}, {k})"),
    "F.interpolate({x}, scale_factor=2, mode='bilinear')",
)
WRITES = (
    *("{x}.neg_()", "{x}.add_({y}.clone())", "{x}.copy_({y}.clone())"),
    *("{x}.fill_({k})", "{x}.sub_({x}.flip({d}))"),
    *("{x}.select({d}, {k}).add_(1)", "{x}[1:].copy_({x}[:-1].clone())"),
    *("{x}[..., ::2].mul_(2)", "{x}.relu_()"),
    f"{{x}}.index_add_({{d}}, {ROWS}, {{y}}.clone())",
    "{x}.index_fill_({d}, torch.arange(1), {k})",
)
# How often each family is drawn: in programs on any tensors, and in those on images.
FAMILIES = {
    VIEWS: (5, 1),
    MOVES: (3, 2),
    JOINS: (2, 5),
    SHUFFLES: (2, 4),
    ARITHMETIC: (4, 3),
    REDUCTIONS: (3, 1),
    PRODUCTS: (5, 1),
    LAYERS: (1, 6),
    DECISIONS: (3, 1),
    ROUNDED: (2, 1),
    ROUNDED_LAYERS: (1, 5),
    WRITES: (3, 1),
}


@dataclass(frozen=True)
class Program:
    calls: list[list[torch.Tensor]]  # each call's inputs; some weights are negated between calls
    has_gradients: bool
    is_training: bool
    is_frozen: bool
    autocast: torch.dtype | None
    layers: dict[str, nn.Module] = field(default_factory=dict)
    steps: tuple[str, ...] = ()
    without_autocast: frozenset[int] = frozenset()  # the steps that turn it off
    rounding: frozenset[int] = frozenset()  # the steps whose results depend on the order of their arithmetic

    def __str__(self):
        inputs = [[(x.dtype, tuple(x.shape), x.stride()) for x in inputs] for inputs in self.calls]
        notes = [f"{name} = {layer}" for name, layer in self.layers.items()]
        notes += [f"{name} = {getattr(self, name)}" for name in ("has_gradients", "is_training", "is_frozen")]
        return "\n# ".join([self.source(), *notes, f"autocast = {self.autocast}", f"inputs = {inputs}"])

    @property
    def is_resized(self):
        return self.calls[0][0].shape != self.calls[-1][0].shape

    @cached_property
    def outputs(self):
        """The last value, some that no step reads, and one that may also be read."""
        last, read = len(self.steps) + 2, set(re.findall(r"\bv(\d+)", " ".join(self.steps)))
        unread = [at for at in range(3, last) if str(at) not in read]
        return list(dict.fromkeys([last, *unread[-6:], len("".join(self.steps)) % (last + 1)]))

    def source(self, is_watched=False):
        lines = ["def forward(self, v0, v1, v2):"]
        for at, step in enumerate(self.steps, 3):
            region = "with torch.autocast('cpu', enabled=False): " * (at in self.without_autocast)
            lines.append(f"{region}v{at} = watch({at}, {step})" if is_watched else f"{region}v{at} = {step}")
        return "\n    ".join([*lines, f"return [{', '.join(f'v{at}' for at in self.outputs)}]"])

    def module(self, watch=None):
        """A module with weights of its own. `watch` maps each step's number and value to a value."""
        exec(self.source(watch is not None), scope := {"torch": torch, "F": F, "watch": watch})
        module = type("Model", (nn.Module,), {"forward": scope["forward"]})()
        for name, layer in self.layers.items():
            module.add_module(name, copy.deepcopy(layer))
        return module.train(self.is_training)

    def run(self, module, wrap=lambda module: module):
        """For each call, the results, the inputs and the buffers afterwards, and the gradients."""
        function, weights, outcomes = wrap(module), list(module.parameters()), []
        for inputs in self.calls:
            leaves = [twin(x).requires_grad_(self.has_gradients and at < 2) for at, x in enumerate(inputs)]
            with (
                torch.backends.nnpack.flags(enabled=False),  # where eager uses it, whole numbers get rounded
                # With AVX-512, oneDNN's bfloat16 convolution spreads a NaN beyond its windows, and the
                # gradient of a strided pointwise one of 8 channels writes past its memory.
                onednn(self.autocast is None),
            ):
                with (
                    torch.set_grad_enabled(self.has_gradients),
                    torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
                ):
                    results = function(*leaves)
                gradients = _gradients(results, leaves[:2] + weights)
            outcome = {
                "result": results,
                "input": leaves,
                "buffer": [buffer.clone() for buffer in module.buffers()],
                "gradient": gradients,
            }
            outcomes.append({kind: [x.detach() for x in tensors] for kind, tensors in outcome.items()})
            for weight in weights[::3]:
                weight.data[-1].neg_()
        return outcomes


def _gradients(results, leaves):
    """Each element has a weight of its own, so that a gradient in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    results = [x for x in results if x.requires_grad]
    weights = [torch.randint(-1, 3, x.shape, generator=generator).to(x.dtype) for x in results]
    return torch.autograd.grad(results, leaves, weights, materialize_grads=True) if results else ()


def differences(actual, expected, tolerance=TOLERANCE):
    """What tells two runs of a program apart."""
    for call, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for kind in theirs:
            for at, (got, wanted) in enumerate(zip(ours[kind], theirs[kind], strict=True)):
                if problem := _difference(got, wanted, tolerance):
                    yield f"{kind} {at} of call {call}: {problem}"
        if _sharing(ours) != _sharing(theirs):
            yield f"the results of call {call} share memory in another way"


def _difference(got, wanted, tolerance):
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype} {list(got.shape)} instead of {wanted.dtype} {list(wanted.shape)}"
    if torch.equal(got, wanted):
        return None
    allowed = tolerance * (1 + _largest(wanted)) if wanted.is_floating_point() else 0
    is_wrong = ~torch.isclose(got, wanted, 0, allowed, equal_nan=True) if allowed else got != wanted
    if not is_wrong.any():
        return None
    first = tuple(is_wrong.nonzero()[0].tolist())
    return f"{is_wrong.sum()} of {wanted.numel()} differ, such as {got[first]} for {wanted[first]} at {first}"


def _sharing(outcome):
    tensors = [x for x in (*outcome["input"], *outcome["result"]) if x.numel()]
    return [[torch._C._is_alias_of(a, b) for b in tensors] for a in tensors]


def random_program(seed, most_steps=None):
    """The program for a seed. With `most_steps` it is the same program, cut short."""
    draw = random.Random(seed)
    is_on_images, length = draw.random() < 0.45, draw.randint(4, 15)
    program = _empty_program(draw, is_on_images)
    # Each program favours a few families, which gives long chains of them.
    shares = [usual[is_on_images] * draw.choice((0.2, 1, 1, 5)) for usual in FAMILIES.values()]
    values, rounded = [list(map(twin, inputs)) for inputs in program.calls], set()
    for _ in range(30 * length):
        if len(program.steps) in (length, most_steps):
            break
        count = len(values[0])
        x = max(count - 1 - int(draw.expovariate(0.5)), draw.randrange(3))
        alike = [at for at in range(count) if values[0][at].shape[-1:] == values[0][x].shape[-1:]]
        y = draw.choice(draw.choice((alike, range(count))))
        family = draw.choices(list(FAMILIES), shares)[0]
        template = draw.choice(family)
        operands = [x, y] if "{y}" in template else [x]
        is_rounded = not rounded.isdisjoint(operands)
        if not all(_may_take(family, template, [call[at] for at in operands], is_rounded) for call in values):
            continue
        with (
            contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError),  # eager refuses the step
            warnings.catch_warnings(action="ignore"),
        ):
            step = template.format(x=f"v{x}", y=f"v{y}", **_arguments(draw, program, values[0][x]))
            longer = _with_step(draw, program, step, values[0][x].dtype, family in (ROUNDED, ROUNDED_LAYERS))
            if family is not WRITES:
                _try_last_step(longer, values)
            program, (values, rounded) = longer, checked_values(longer, operands)
    return program


def _empty_program(draw, is_on_images):
    has_gradients = draw.random() < 0.25
    has_autocast = draw.random() < (0.25 if has_gradients else 0.12)
    is_frozen = not has_gradients and draw.random() < (0.5 if is_on_images else 0.15)
    if is_on_images:
        shape = [draw.choice((1, 1, 2, 3)), draw.choice(CHANNELS), *draw.choices(SIDES, k=2)]
    else:
        shape = draw.choices(EXTENTS, k=draw.choice([1, 2, 2, 2, 3, 3]))
        if draw.random() < 0.25:
            shape[draw.randrange(len(shape))] = draw.choice((0, 0, *LONG_EXTENTS[: 4 - len(shape) // 3 * 3]))
    shapes = [shape] * (1 + is_frozen)
    if draw.random() < 0.15:
        fixed = 1 if is_on_images else draw.choice((None, len(shape) - 1))  # as a layer needs
        shapes = [shape, [extent + 6 * (extent > 1 and dim != fixed) for dim, extent in enumerate(shape)]]
    is_floating = has_gradients or draw.random() < (0.8 if is_on_images else 0.5)
    dtypes = draw.choices(FLOATS if is_floating else FLOATS + OTHERS, k=3)
    dtypes = [torch.float32] * 3 if has_autocast else dtypes if draw.random() < 0.3 else dtypes[:1] * 3
    kinds, has_specials = draw.choices([0, 0, 1, 2], k=3), not has_gradients and draw.random() < 0.25
    generator = torch.Generator().manual_seed(draw.getrandbits(32))

    def tensor(shape, dtype, kind):
        x = torch.randint(-2 * dtype.is_signed, 3, shape, generator=generator).to(dtype)
        for special in (torch.nan, torch.inf, -torch.inf) if has_specials and dtype.is_floating_point else ():
            x[torch.rand(shape, generator=generator) < (0.001 if is_on_images else 0.01)] = special
        if kind == 1 and len(shape) == 4:
            return x.contiguous(memory_format=torch.channels_last)
        return [x, *layouts(x)][kind] if shape else x

    calls = [list(map(tensor, (shape, shape, shape[1:]), dtypes, kinds)) for shape in shapes]
    is_training = not is_frozen and draw.random() < (0.8 if has_gradients else 0.2)
    return Program(
        calls, has_gradients, is_training, is_frozen, draw.choice(HALVES) if has_autocast else None
    )


def _arguments(draw, program, x):
    rank, channels, width = max(x.dim(), 1), x.shape[1:2].numel(), x.shape[-1:].numel()
    return {
        **{"d": draw.randrange(rank), "e": draw.randrange(rank), "k": draw.randint(-2, 3)},
        **{"c": channels, "w": width, "n": draw.choice(CHANNELS), "s": draw.randint(1, 2)},
        "g": draw.choice([groups for groups in range(2, 9) if channels % groups == 0] or [1]),
        "t": draw.choice(FLOATS if program.has_gradients else FLOATS + OTHERS),
    }


def _with_step(draw, program, step, dtype, is_rounding):
    at, layers = len(program.steps) + 3, dict(program.layers)

    def submodule(match):
        name = f"layer{len(layers)}"
        is_cast = program.autocast and dtype.is_floating_point
        layers[name] = _layer(match[0], torch.float32 if is_cast else dtype, draw.getrandbits(32))
        return f"self.{name}"

    step = re.sub(r"nn\.\w+\([^()]*\)", submodule, step)
    turns_autocast_off = program.autocast is not None and draw.random() < (0.6 if is_rounding else 0.2)
    return replace(
        program,
        layers=layers,
        steps=(*program.steps, step),
        without_autocast=program.without_autocast.union([at] * turns_autocast_off),
        rounding=program.rounding.union([at] * is_rounding),
    )


def _layer(constructor, dtype, seed):
    """Most weights of a large matrix or filter are zero, so that its results stay small."""
    generator = torch.Generator().manual_seed(seed)
    with torch.device("meta"):
        layer = eval(constructor).to(dtype)
    if any(x.numel() > MOST_ELEMENTS for x in layer.parameters()):
        raise ValueError("the layer is too large")
    for name, x in layer.to_empty(device="cpu").state_dict().items():
        is_kept = torch.rand(x.shape, generator=generator) * x.shape[1:].numel() < 4
        x.copy_(torch.randint(0 if name == "running_var" else -1, 3, x.shape, generator=generator) * is_kept)
    return layer


def _may_take(family, template, operands, is_rounded):
    x, is_finite = operands[0], lambda x: bool(x.isfinite().all())
    if family is WRITES and (x.numel() > 1 and _may_overlap(x)):
        return False
    if is_rounded and (family is DECISIONS or not all(x.is_floating_point() for x in operands)):
        return False  # noise would step over an equality
    if template == "{x}.to({t})":  # out of range, a float converts to anything
        return not x.is_floating_point()
    if "conv1d" in template and not is_finite(operands[1]):  # eager multiplies padding only at times
        return False
    if re.search("@|linear|conv", template) and not all(x.numel() for x in operands):
        is_alike = len({x.dtype for x in operands}) == 1  # eager checks no types when an operand is empty
        return is_alike and (x.is_floating_point() or "softmax" not in template)
    if "pixel_" in template:  # eager gives an empty operand back in its old shape
        return x.numel() > 0
    if "gelu" in template:  # eager's kernels disagree on an infinity
        return is_finite(x)
    if (
        "softmax(-1) @" in template or "attention" in template
    ):  # it may skip a masked block, and the NaNs in it
        return all(map(is_finite, operands))
    is_half = any(x.dtype in HALVES for x in operands)
    return not (is_half and ("index_add" in template or "scatter_add" in template))


def _may_overlap(x):
    return (
        torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride()).unique().numel()
        < x.numel()
    )


def _try_last_step(program, values):
    """Most steps do not fit their operands, and this finds that out without running the others."""
    layers, at = nn.ModuleDict(program.layers).eval(), len(program.steps) + 2
    is_cast = program.autocast is not None and at not in program.without_autocast
    for call in values:
        scope = {"torch": torch, "F": F, "self": layers, **{f"v{at}": x for at, x in enumerate(call)}}
        with torch.no_grad(), torch.autocast("cpu", program.autocast, enabled=is_cast):
            _require_tame(eval(program.steps[-1], scope))


def checked_values(program, operands):
    """Each call's values, and the numbers of the rounded ones. Raises if rounding could fail the program."""
    expected, values, is_exact = _run_in_eager(program, sign=0)
    for call in values:
        _require_tame(call[-1])
        if call[-1].dtype in HALVES and not all(_is_whole(call[at]) for at in operands):
            raise ValueError("the order of a sum could change how it rounds to half precision")
    rounded = set()
    for sign in () if is_exact else (1, -1):  # at a tie, one of the two tips it over
        actual, noisy, _ = _run_in_eager(program, sign)
        if problem := next(differences(actual, expected, TOLERANCE / 2), None):
            raise ValueError(problem)
        for ours, theirs in zip(noisy, values, strict=True):
            rounded |= {at for at, x in enumerate(ours) if _difference(x, theirs[at], 0) and x.numel()}
    return values, rounded


def _run_in_eager(program, sign):
    """The outcomes, each call's values, and whether nothing rounded. `sign` scales the noise."""
    generator, values, is_exact = torch.Generator().manual_seed(0), [], not program.rounding

    def noisy(x):
        if not sign or not x.is_floating_point():
            return x
        noise = torch.empty_like(x, dtype=torch.float32).uniform_(-0.5, 0.5, generator=generator)
        return (x + (noise + noise.sign() / 2) * (sign * NOISE * (1 + _largest(x)))).to(x.dtype)

    def on_gradient(at, gradient):
        nonlocal is_exact
        if gradient is None:
            return None
        if gradient.dtype in HALVES and not sign:
            _require_tame(gradient)
        is_rounded = at in program.rounding or not _is_whole(gradient)  # as where a tie shares it out
        is_exact &= not is_rounded
        return noisy(gradient) if is_rounded else gradient

    def watch(at, x):
        x = noisy(x) if at in program.rounding else x
        if x.requires_grad:
            x.register_hook(lambda gradient: on_gradient(at, gradient))
        values[-1].append(x.detach())
        return x

    module = program.module(watch)
    module.register_forward_pre_hook(lambda _, inputs: values.append([x.detach() for x in inputs]))
    outcomes = program.run(module)
    for gradient in (x for outcome in outcomes for x in outcome["gradient"]):
        if not gradient.isfinite().all() or _largest(gradient) > (LARGEST_WHOLE if program.autocast else 1e5):
            raise ValueError("a gradient is too large to be exact")
    return outcomes, values, is_exact


def _require_tame(x):
    if x.numel() > MOST_ELEMENTS or x.dim() > 5:
        raise ValueError("a value has too many elements")
    largest = _largest(x)
    if largest > LARGEST_WHOLE or ((largest > LARGEST_ROUNDED or x.dtype in HALVES) and not _is_whole(x)):
        raise ValueError("a value is too large, or not exact in half precision")


def _largest(x):
    return x.detach().float().nan_to_num(0, 0, 0).abs_().max().item() if x.numel() else 0


def _is_whole(x):
    return not x.is_floating_point() or not x.detach().frac().nan_to_num_(0).any()
