"""An op that asks a memoized function for its tensors in each call, as their sizes are known only then."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch.utils._pytree import tree_leaves

# The functions, by id. Each takes the sizes, and lives as long as the code that was compiled with it.
look_ups: weakref.WeakValueDictionary[int, Callable[..., object]] = weakref.WeakValueDictionary()


def _look_up(key: int, sizes: Sequence[int], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Gives copies, as kernels may write over a result that nothing reads again."""
    tables = [leaf for leaf in tree_leaves(look_ups[key](sizes)) if isinstance(leaf, torch.Tensor)]
    return [torch.empty_like(blank).copy_(table) for blank, table in zip(like, tables, strict=True)]


_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define("memoized(int key, SymInt[] sizes, Tensor[] like) -> Tensor[]")
_library.impl("memoized", _look_up, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fuseline::memoized", lambda key, sizes, like: list(map(torch.empty_like, like)), lib=_library
)

MEMOIZED = torch.ops.fuseline.memoized.default
