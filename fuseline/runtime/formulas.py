"""What the generated Python for a size may refer to, besides symbols."""

import math

import torch


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


NAMES = {"math": math, "torch": torch, "ceil_div": ceil_div}
