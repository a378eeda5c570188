"""Random loops over a varying length, whose variables start shared or expanded, and trade places."""

import random
import runpy

import pytest
import torch
from harness import sample

import fuseline

VARIABLES = ["a", "b", "c"]
FIRSTS = [
    *("x[0]", "x[-1]", "w", "z.t()", "z.clone()", "z.detach()", "x.mean(0)", "w.flip(0)", "torch.eye(4)"),
    *("x.new_zeros(4, 4)", "w[0].expand(4, 4)", "x[0, :, :1].expand(4, 4)", "x.new_ones(()).expand(4, 4)"),
]
# None grows fast or jumps, so rounding stays small.
FORMULAS = [
    *("({} + {}) * 0.5", "({} * {}).tanh()", "({} @ {} / 4).sin()", "({} - {}.t()).cos()"),
    *("torch.where(r > 0, {}, {})", "({} + {}.sum(0, keepdim=True)).softmax(-1)", "({} + {}[1]) * 0.4"),
    *("({} * (t + 1) / 9 + {}).tanh()", "({}.detach() * 0.3 + {}) * 0.7", "torch.cat([{}[:2], {}[2:]])"),
    *("(({} + {}) / 2).t()", "(({} + {}) / 2).mean(0).expand(4, 4)", "({}.roll(1, 0) - {}).sigmoid()"),
    *("({}.reshape(2, 8).flip(1).reshape(4, 4) * {}).sin()", "({}.cumsum(0) * 0.2 + {}.contiguous() * 0.3)"),
]
HEADS = [
    ["for t in range(len(x)):", "    r = x[t]"],
    ["for t in reversed(range(x.shape[0])):", "    r = x[t]"],
    ["for t in range(1, len(x)):", "    r = x[t] - x[t - 1]"],
    ["for t in range(0, len(x), 2):", "    r = x[t]"],
    ["for t, r in enumerate(x):"],
    ["for t, r in enumerate(x.unbind()[::-1]):"],
]
STATEMENTS = [
    "{p} = {value}",
    "{p} = {value}",
    "{p} = {q} = {value}",
    "{p}, {q} = {q}, {value}",
    "{p}, {q} = {q}, {p}",
    "new = {p} * 0.5; new += {value}; {p} = new",
    "out[t] = {value}",
    "rows.append({p})",
    "rows.append({value})",
    "for inner in x: {p}, {q} = ({q} + inner).tanh(), {p}",
    "for _ in range(2): {p} = {value}",
    "if t % 2: {p} = {value}",
]


def formula(draw, depth):
    if depth == 0 or draw.random() < 0.2:
        return draw.choice([*VARIABLES, "z", "w", "r"])
    return f"({draw.choice(FORMULAS).format(formula(draw, depth - 1), formula(draw, depth - 1))})"


def source(draw):
    lines = ["z, out, rows = x[0] * 0.5, torch.zeros_like(x), [w]"]
    for at, name in enumerate(VARIABLES):
        lines.append(f"{name} = {draw.choice(draw.choice([FIRSTS, ['z', *VARIABLES[:at]]]))}")
    for _ in range(draw.choice([1, 1, 2])):
        lines += draw.choice(HEADS)
        for statement in draw.choices(STATEMENTS, k=draw.randint(2, 4)):
            p, q = draw.sample(VARIABLES, 2)
            lines.append("    " + statement.format(p=p, q=q, value=formula(draw, 2)))
    lines.append(f"return {', '.join(draw.sample(VARIABLES, draw.randint(1, 3)))}, out, torch.stack(rows)")
    return "\n    ".join(["import torch\ndef program(x, w):", *lines])


def outcome(program, inputs, has_gradients):
    leaves = [x.clone().requires_grad_(has_gradients) for x in inputs]
    with torch.set_grad_enabled(has_gradients):
        results = program(*leaves)
    loss = sum(result.sin().sum() for result in results)
    return results, has_gradients and torch.autograd.grad(loss, leaves, materialize_grads=True)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(100))
def test_a_random_loop_agrees_with_eager(seed, tmp_path):
    draw, path = random.Random(seed), tmp_path / "program.py"
    path.write_text(text := source(draw))
    program, has_gradients = runpy.run_path(str(path))["program"], draw.random() < 0.4
    fast = fuseline.compile(program, strict=True)
    for length in (2, 5, 6):
        inputs = sample(length, 4, 4), sample(4, 4) * 0.4
        got, expected = (outcome(each, inputs, has_gradients) for each in (fast, program))
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3, msg=lambda found: f"{found}\n{text}")
