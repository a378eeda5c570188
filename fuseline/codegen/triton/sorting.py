"""A `Sort` on a GPU. A prologue writes out keys that are not a strided tensor, and PyTorch orders them.

Its radix sort spreads one long row over the whole GPU, and puts equal keys where eager does.
"""

from fuseline.codegen.triton.candidates import Writer, is_strided, view
from fuseline.ir.index import Axis, as_one, substitute
from fuseline.ir.kernels import Nest
from fuseline.ir.values import Load, Sort
from fuseline.plan.triton import Candidate, LibraryCall, Step


def sort_candidate(writer: Writer, name: str, nest: Nest) -> Candidate:
    column, moves = as_one("j", nest.inner)
    (store,) = nest.rewritten(nest.outer, (column,), moves).stores
    sort, axes = store.value, (*nest.outer, column)
    assert isinstance(sort, Sort)
    steps: list[Step] = []
    keys = sort.body
    if not (isinstance(keys, Load) and is_strided(keys)):
        prologue, keys = writer.staged(f"{name}_keys", keys, axes)
        steps.append(prologue)
    wanted = Axis("wanted", sort.count.offset)
    address = substitute(store.address, {column: wanted.index})
    tensors = view(keys.buffer, keys.address, axes), view(store.buffer, address, (*nest.outer, wanted))
    options = (("method", sort.method), ("descending", sort.is_descending))
    return writer.candidate("library", [*steps, LibraryCall("sort", tensors, options)])
