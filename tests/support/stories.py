"""Plays a piece of user code in eager and compiled, and compares what it gives."""

from functools import partial

import torch
from torch.testing import assert_close

import fuseline


def agree(story, tolerance=1e-4, **options):
    """`story` takes what to call in place of `fuseline.compile`."""
    results = []
    for compile in (lambda function: function, partial(fuseline.compile, **{"strict": True, **options})):
        torch.manual_seed(0)
        results.append(story(compile))
    assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
