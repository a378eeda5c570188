"""A kernel as a C++ file: a function for each phase, which every thread calls.

Its arguments are an array of 64-bit words: the parameters' addresses, the symbols' values, and
last the address of the phase's library function.
"""

from dataclasses import dataclass
from functools import lru_cache

from fuseline.codegen.cpp import attention, matmul, routes, row_tiles, sorting, winograd
from fuseline.codegen.cpp.drivers import DriverCall, Problem
from fuseline.codegen.cpp.expressions import partial_sums_width
from fuseline.codegen.cpp.pairs import WORD_TYPES, words_name
from fuseline.codegen.cpp.windows import loops_for
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir.kernels import THREADS, Body, Nest
from fuseline.ir.sizes import Size


@dataclass(frozen=True)
class Source:
    text: str
    functions: tuple[str, ...]  # for each phase
    libraries: tuple[str | None, ...]  # for each phase, the source of the `fuseline_driver` that it calls
    scratch_bytes: tuple[Size, ...]  # for each phase, what each thread needs


@lru_cache(maxsize=1 << 10)
def emit(body: Body, vector_bytes: int) -> Source:
    if body.row_tiles:
        return _in_row_tiles(body, vector_bytes)
    arguments = {}
    for at, parameter in enumerate(body.parameters):
        pointer = f"{'' if parameter in body.written else 'const '}{ELEMENT_TYPES[parameter.dtype]}*"
        arguments[parameter.name] = f"{pointer} __restrict {parameter.name} = ({pointer})args[{at}];"
    for name in body.symbols:
        arguments[name] = f"const i64 {name} = args[{len(arguments)}];"
    library, count = f"args[{len(arguments)}]", len(arguments) + 1
    arguments |= {name: f"const i64 {name} = args[{at}];" for at, name in enumerate(routes.SYMBOLS, count)}
    for at, parameter in enumerate(body.parameters):
        if word_type := WORD_TYPES.get(parameter.dtype):
            words, pointer = words_name(parameter.name), f"const {ELEMENT_TYPES[word_type]}*"
            arguments[words] = f"{pointer} {words} = ({pointer})args[{at}];"
    arguments["faults"] = "i32 faults = 0;"

    lines = ['#include "kernel.h"', ""]
    functions = tuple(f"phase{at}" for at in range(len(body.phases)))
    libraries: list[str | None] = []
    scratch_bytes: list[Size] = []
    for function, nest in zip(functions, body.phases, strict=True):
        name = f"{function}_after_clearing" if nest.partial_sums else function
        if nest.attends or nest.contracts:
            routed = routes.Routed.of(nest)
            call = DriverCall(f"{name}_route" if routed else name, arguments, vector_bytes)
            problem = _problem(call, routed.part if routed else nest)
            lines += call.lines(problem, library)
            lines += routed.phase(name, call.name, arguments, count) if routed else []
            libraries.append(problem.library)
            scratch_bytes.append(problem.scratch_bytes)
        elif nest.is_sort:
            code = Writer(arguments)
            scratch_bytes.append(sorting.sort_rows(code, nest, vector_bytes))
            lines += [sorting.HEADER, "", *code.phase(name)]
            libraries.append(None)
        else:
            loops = loops_for(Writer(arguments), nest, vector_bytes)
            loops.as_tasks()
            lines += loops.code.phase(name)
            libraries.append(None)
            scratch_bytes.append(loops.scratch_bytes)
        if nest.partial_sums:
            code = Writer(arguments)
            for store in nest.partial_sums:
                code.line(
                    f"clear_partial_sums({store.buffer.name}, {partial_sums_width(store)}, {THREADS}, team);"
                )
            code.line(f"{name}(args, team);")
            lines += code.phase(function)
    return Source("\n".join(lines), functions, tuple(libraries), tuple(scratch_bytes))


def _problem(call: DriverCall, nest: Nest) -> Problem:
    """Chooses the driver."""
    if nest.attends:
        return attention.describe(call, nest)
    if nest.contracts[0].algorithm == "winograd":
        return winograd.describe(call, nest)
    return matmul.describe(call, nest)


def _in_row_tiles(body: Body, vector_bytes: int) -> Source:
    """The phases ahead of the row tiles stay as they are, and one more function runs all the others."""
    ahead = len(body.phases) - len(body.row_tiles)
    source = emit(row_tiles.one_tile(body), vector_bytes)
    text, scratch = row_tiles.emit_row_tiles(
        body, source.functions[ahead:], max(source.scratch_bytes[ahead:])
    )
    return Source(
        f"{source.text}\n{text}",
        (*source.functions[:ahead], row_tiles.FUNCTION),
        (*source.libraries[:ahead], next(filter(None, source.libraries[ahead:]), None)),
        (*source.scratch_bytes[:ahead], scratch),
    )
