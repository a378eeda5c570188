"""From a model to the files of its folder: the plan, a library for each kind of CPU, and the weights."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuseline import native, progress
from fuseline.compiler.export import folder as folders
from fuseline.compiler.export.declaration import Declaration
from fuseline.compiler.export.interface import Arguments
from fuseline.compiler.export.shapes import symbolic
from fuseline.compiler.export.tables import Tables, output_layouts
from fuseline.compiler.export.variants import Variant, trace_variants
from fuseline.compiler.export.weights import WeightFile
from fuseline.compiler.suggestions import unknown_name
from fuseline.errors import Error
from fuseline.ir.scalar_ops import DTYPES
from fuseline.native.constants import SAVED_MOST_DIMENSIONS
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression
from fuseline.plan.printer import plan_text
from fuseline.runtime import host
from fuseline.runtime.build import linking
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.runtime.saved import manifest
from fuseline.target import CPUS, Cpu, Target


def save(
    model: Callable[..., Any], folder: Path, arguments: Arguments, cpus: Sequence[Cpu], precision: str
) -> None:
    for given in arguments.inputs:
        tensor = given.example
        if not tensor.is_cpu:
            raise Error(f"Cannot export with {given.name} on {tensor.device}: a saved model runs on the CPU.")
        if tensor.is_complex():
            raise Error(f"Cannot export {given.name}, a complex tensor: pass its `torch.view_as_real`.")
        if tensor.dtype not in DTYPES or tensor.dim() > SAVED_MOST_DIMENSIONS:
            raise Error(
                f"Cannot export {given.name}, a tensor of {tensor.dtype} in {tensor.dim()} dimensions."
            )
    for cpu in cpus:  # a missing compiler is reported before the long work
        Toolchain.of(cpu, is_portable=True).command  # noqa: B018
    with folders.staging(folder) as staged, progress.step("exporting"):
        targets = [Target(cpu, back_end="cpp", precision=precision) for cpu in cpus]
        declared, variants = trace_variants(model, arguments, targets)
        outputs = output_layouts(variants[0].programs[cpus[0]])
        if any(len(layout.shape) > SAVED_MOST_DIMENSIONS for layout in outputs):
            raise Error(f"Cannot export a result of more than {SAVED_MOST_DIMENSIONS} dimensions.")
        tables = {cpu: Tables(cpu, arguments.inputs) for cpu in cpus}
        with progress.step("packing weights"), (staged / "weights").open("wb") as file:
            weights = WeightFile(file)
            for cpu in cpus:
                for variant in variants:
                    tables[cpu].add(
                        variant, weights.add(variant.programs[cpu], [*variant.trace.weights.values()])
                    )
            weight_bytes = weights.finish()
        libraries = {
            cpu: _library(cpu, table.units(), table.source(declared, outputs, weight_bytes))
            for cpu, table in tables.items()
        }
        identity = hashlib.sha256(b"".join([weights.checksums, *libraries.values()])).hexdigest()[:16]
        (staged / "weights").rename(staged / manifest.weights_name(identity))
        for cpu, library in libraries.items():
            (staged / manifest.library_name(cpu.name, identity)).write_bytes(library)
        shutil.copyfile(native.FOLDER / "saved" / manifest.HEADER, staged / manifest.HEADER)
        folders.write_manifest(staged, _described(identity, arguments, declared, variants, cpus))


def parse_cpus(names: Any) -> list[Cpu]:
    """The best kind comes first, as a loader takes the first that it can run."""
    if names is None:
        return [replace(host.cpu(), has_bfloat16_dot=False)]  # which others of its kind may lack
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in given):
        raise Error(f"cpus must be a list of names, such as {list(CPUS)}, not {names!r}.")
    chosen = set()
    for word in re.split(r"[\s,;]+", ",".join(given).lower().replace("_", "-").strip(" ,;")):
        name = {"arm64": "aarch64"}.get(word, re.sub(r"^-?v", "x86-64-v", word))
        if name not in CPUS:
            raise unknown_name("kind of CPU", word, CPUS, "cpus")
        chosen.add(CPUS[name])
    return sorted(chosen, key=lambda cpu: (-cpu.vector_bytes, cpu.name))


def _library(cpu: Cpu, units: Iterable[str], runner: str) -> bytes:
    plainest = replace(cpu, features=(), vector_bytes=16)
    sources = [
        *((unit, Toolchain.of(cpu, is_portable=True)) for unit in units),
        (runner, Toolchain.of(plainest, is_portable=True)),
    ]
    return linking.link(sources, Toolchain.of(plainest, is_portable=True))


def _described(
    identity: str,
    arguments: Arguments,
    declared: Declaration,
    variants: Sequence[Variant],
    cpus: Sequence[Cpu],
) -> manifest.Manifest:
    """fuseline.h reads the first three entries by their position."""
    first, general = variants[0], {condition.holds for condition in declared.conditions()}
    names = first.trace.shapes.in_terms_of(declared)

    def texts(conditions: Iterable[Expression]) -> list[str]:
        return [expressions.text(condition) for condition in conditions if condition not in general]

    return {
        "format": manifest.FORMAT,
        "id": identity,
        "cpus": [cpu.name for cpu in cpus],
        "sizes": {str(symbol): bounds for symbol, bounds in declared.ranges.items()},
        "inputs": [
            _tensor(given.example.dtype, shape) | {"name": given.name}
            for given, shape in zip(arguments.inputs, declared.extents, strict=True)
        ],
        "outputs": [
            _tensor(output.dtype, (symbolic(extent).xreplace(names) for extent in output.shape))
            for output in first.outputs
        ],
        "parameters": arguments.parameters,
        "is_ordered": arguments.is_ordered,
        "result": first.trace.result,
        "variants": [
            {
                "conditions": texts(variant.conditions),
                "paths": list(map(texts, variant.paths)),
                "kernels": {cpu.name: len(variant.programs[cpu].kernels) for cpu in cpus},
                "plans": {cpu.name: plan_text(variant.programs[cpu].plan) for cpu in cpus},
            }
            for variant in variants
        ],
    }


def _tensor(dtype: Any, shape: Iterable[Any]) -> dict[str, Any]:
    return {"dtype": str(dtype).removeprefix("torch."), "shape": list(map(str, shape))}
