"""The expression trees that stand for run-time sizes."""

import pytest

from fuseline.ir import sizes
from fuseline.plan import expressions
from fuseline.plan.expressions import apply, evaluate

ROWS, COLUMNS = sizes.symbol("rows", positive=True), sizes.symbol("columns", positive=True)


@pytest.mark.parametrize(
    "size", [7, ROWS, 3 * ROWS**2 * COLUMNS - COLUMNS + 1, sizes.rounded_up(ROWS * COLUMNS + 1, 16) - ROWS]
)
def test_a_size_keeps_its_value(size):
    symbols = {"rows": 5, "columns": 11}
    assert evaluate(sizes.expression(size), symbols) == sizes.evaluate(size, symbols)


def test_numbers_are_folded():
    assert expressions.rounded_up(expressions.greatest([3, 70, 0]), 64) == 128
    assert expressions.text(expressions.total([2, "rows", -2, expressions.product([1, "rows", 4])])) == (
        "(rows + (rows * 4))"
    )


def test_only_the_chosen_branch_is_evaluated():
    assert evaluate(apply("select", "rows", apply("floordiv", 6, "rows"), -1), {"rows": 0}) == -1


def test_a_long_sum_does_not_exhaust_the_stack():
    assert evaluate(expressions.total(["rows"] * 5000), {"rows": 2}) == 10000
