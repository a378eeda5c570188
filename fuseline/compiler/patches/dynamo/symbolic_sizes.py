"""Takes over Dynamo's records of which sizes and numbers vary, which it keeps for the whole process."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch._dynamo import pgo, symbolic_convert
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.variables import builder
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fuseline.compiler.patches.replacing import replaced, wrapped


class Forecast(Protocol):
    """Says what will vary in later calls. A source's name is the Python that reaches a value."""

    def note(self, source: Source, value: Any) -> None: ...
    def number_varies(self, source: str) -> bool: ...
    def size_stays(self, source: str) -> bool: ...
    def equals_of(self, source: str) -> Hashable | None: ...
    def varying_dims(self, source: str, tensor: torch.Tensor, has_changed: bool) -> Collection[int]: ...


def history_of_one_model(shape_history: dict[Any, Any]) -> AbstractContextManager[None]:
    """Dynamo remembers sizes by code object, which all the instances of a class share."""
    return replaced(pgo, "_CODE_STATE", shape_history)


def floats_of_one_frame() -> AbstractContextManager[None]:
    """Dynamo lists the floats that must be constants by position, so the list would bind later frames."""
    return replaced(symbolic_convert.TensorifyState, "force_specializations", set())


@contextmanager
def anticipated(forecast: Forecast) -> Iterator[None]:
    """Tells Dynamo that the sizes and numbers in the forecast have changed already."""

    def note(wrap: Any, reader: Any, value: Any) -> Any:
        forecast.note(reader.source, value)
        return wrap(reader, value)

    def record_number(record: Any, tracer: Any, source: str, seen: Any, **options: Any) -> Any:
        entry = record(tracer, source, seen, **options)
        return replace(entry, scalar=pgo.auto_dynamic) if forecast.number_varies(source) else entry

    def record_sizes(record: Any, tracer: Any, source: str, tensor: torch.Tensor) -> Any:
        entry = record(tracer, source, tensor)
        if not isinstance(entry.size, tuple):
            return entry
        varying = forecast.varying_dims(source, tensor, pgo.auto_dynamic in entry.size)
        sizes = tuple(pgo.auto_dynamic if dim in varying else size for dim, size in enumerate(entry.size))
        return replace(entry, size=sizes) if varying else entry

    with (
        wrapped(builder.VariableBuilder, "_wrap", note),
        wrapped(builder, "process_automatic_dynamic", record_number),
        wrapped(builder, "record_automatic_dynamic", record_sizes),
    ):
        yield


def kept_constant(forecast: Forecast) -> AbstractContextManager[None]:
    """Exempts from `dynamic=True` the sizes that the forecast expects to stay, unless they are marked."""

    def create_symbol(
        create: Any,
        shapes: ShapeEnv,
        val: Any,
        source: Source,
        dynamic_dim: DimDynamic = DimDynamic.DUCK,
        *args: Any,
        **named: Any,
    ) -> Any:
        stays = dynamic_dim is DimDynamic.DUCK and forecast.size_stays(source.name)
        return create(shapes, val, source, DimDynamic.STATIC if stays else dynamic_dim, *args, **named)

    return wrapped(ShapeEnv, "create_symbol", create_symbol)


def shared_by_layers(forecast: Forecast) -> AbstractContextManager[None]:
    """Gives one symbol to the sizes that are equal now and that the forecast expects to stay equal.

    PyTorch can do that for all equal sizes, and then guards on their equality. Here each group gets its own
    table of symbols, so that a batch of 7 is not taken for a length of 7.
    """
    # Each attempt to trace has a ShapeEnv of its own. An entry keeps it alive, so that its id is not reused.
    tables: dict[Hashable, tuple[ShapeEnv, dict[int, Any]]] = {}

    def create_symbol(
        create: Any,
        shapes: ShapeEnv,
        val: Any,
        source: Source,
        dynamic_dim: DimDynamic = DimDynamic.DUCK,
        constraint_dim: Any = None,
        *args: Any,
        **named: Any,
    ) -> Any:
        is_free = constraint_dim is None or constraint_dim.warn_only  # unlike a size that the user has marked
        group = forecast.equals_of(source.name) if dynamic_dim is DimDynamic.DYNAMIC and is_free else None
        if group is None:
            return create(shapes, val, source, dynamic_dim, constraint_dim, *args, **named)
        _, symbols = tables.setdefault((id(shapes), group), (shapes, {}))
        is_number = not isinstance(source, TensorPropertySource)
        if is_number and val in symbols and symbols[val] in shapes.replacements:
            del symbols[val]  # tracing has fixed its value, and Dynamo takes a number only as a bare symbol
        with replaced(shapes, "val_to_var", symbols):
            return create(shapes, val, source, DimDynamic.DUCK, None, *args, **named)

    return wrapped(ShapeEnv, "create_symbol", create_symbol)
