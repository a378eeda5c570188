import pytest
from random_programs import random_program


@pytest.mark.parametrize("seed", range(24))
def test_random_program(check, seed):
    program, inputs = random_program(seed)
    check(program, *inputs, dynamic=seed % 4 == 0, strides=False)
