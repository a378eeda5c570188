"""Keeps a random op whose result nothing reads, since it moves the generator for those that follow."""

from contextlib import AbstractContextManager

import torch._inductor.config


def kept() -> AbstractContextManager[None]:
    """FX removes dead code by this setting, whichever back end it traces for."""
    return torch._inductor.config.patch(fallback_random=True)
