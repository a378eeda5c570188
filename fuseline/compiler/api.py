"""The public functions. They import Dynamo only when called, since that is as slow as importing torch."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, overload

import torch

from fuseline.compiler import torch_internals
from fuseline.compiler.options import (
    GraphPass,
    Options,
    is_disabled,
    parse_precision,
    warn_of_unknown_variables,
)
from fuseline.compiler.patches import collector
from fuseline.diagnostics.report.report import Report
from fuseline.errors import Error
from fuseline.runtime import heap, host
from fuseline.runtime.saved import manifest

Model = TypeVar("Model", bound=Callable[..., Any])


@overload
def compile(model: Model, **options: Any) -> Model: ...
@overload
def compile(model: None = None, **options: Any) -> Callable[[Model], Model]: ...
def compile(
    model: Any = None,
    *,
    freeze: bool = False,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    strict: bool = False,
    cuda_graphs: bool = False,
    target: str | None = None,
    precision: str | None = None,
    allow_ops: str | Iterable[str] = (),
    deny_ops: str | Iterable[str] = (),
    disable_fusions: str | Iterable[str] = (),
    passes: Iterable[GraphPass] = (),
    verify: bool = False,
    **unknown: Any,
) -> Any:
    """Compiles a module, a module class, a function, a method or an optimizer's step, on its first call.

    Without `model`, returns a decorator.

    Args:
        freeze: for inference, fold and pack the weights of modules in evaluation mode once, and
            again when they change. See `refresh`.
        dynamic: True compiles for any sizes at once, False for each size anew, and None makes a
            size symbolic once it has changed.
        fullgraph: raise `Unsupported` unless the whole call is captured as one graph.
        strict: raise `Unsupported` instead of running anything in PyTorch.
        cuda_graphs: record the launches of each static graph on a GPU once, and replay them.
        target: "cpp" or "triton"; by default the tensors' device decides. "triton" on CPU tensors
            runs Triton's interpreter. A kind of CPU, such as "x86-64-v3", means C++ for that CPU, and
            a GPU's architecture, such as "sm_80", means Triton for that GPU.
        precision: "full", or "fast" for matrix products and convolutions with about TF32's accuracy.
            By default FUSELINE_PRECISION decides, and without that it is "full".
        allow_ops: compile only these ops, such as "gelu" or "aten.add.Tensor".
        deny_ops: run these ops in PyTorch. Denying wins over allowing. "random" names all ops that draw
            random numbers, which then are eager's.
        disable_fusions: kinds of fusion to leave out, such as "epilogue".
        passes: callables that edit each ATen `GraphModule`, or return a new one, before lowering.
        verify: check each kernel against PyTorch as it runs, and raise `Error` on a mismatch. It is slow.
    """
    options = Options.parse(
        freeze=freeze,
        dynamic=dynamic,
        fullgraph=fullgraph,
        strict=strict,
        cuda_graphs=cuda_graphs,
        target=target,
        precision=precision,
        allow_ops=allow_ops,
        deny_ops=deny_ops,
        disable_fusions=disable_fusions,
        passes=passes,
        verify=verify,
        **unknown,
    )
    return partial(_compile, options=options) if model is None else _compile(model, options)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Makes a trial call of `model`, and reports what it ran, how fast, and what it left to PyTorch.

    Weights, buffers, gradients, optimizers, the arguments and the random state end as they were.
    What uses no compiled code is compiled with the default options. A strict model reports its
    fallbacks instead of raising.
    """
    with collector.paused(), torch_internals.relied_on():
        from fuseline.compiler.trial_call import explain_call

    return explain_call(model, args, kwargs, partial(_compile, options=Options()))


def export(
    model: Callable[..., Any],
    folder: str | os.PathLike[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    cpus: str | Iterable[str] | None = None,
    precision: str = "full",
) -> None:
    """Compiles a model for inference and saves it in a folder, which `fuseline.load` runs without PyTorch.

    Args:
        args, kwargs: example arguments. Those that are not tensors are fixed at these values.
        dynamic_shapes: the sizes that may vary, as in `torch.export`. Each may also be 1.
        cpus: any of "x86-64-v2", "x86-64-v3", "x86-64-v4" and "aarch64"; by default this machine's kind.
        precision: "full" or "fast", as in `compile`.
    """
    if not callable(model) or isinstance(model, type | torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise Error(f"Cannot export {model!r}: pass a module or a function.")
    precision = parse_precision("precision", precision)
    with collector.paused():
        with torch_internals.relied_on():
            from fuseline.compiler import logs
            from fuseline.compiler.export import interface, saving

        logs.configure()
        arguments = interface.Arguments(model, args, kwargs, dynamic_shapes)
        saving.save(model, manifest.folder_of(folder), arguments, saving.parse_cpus(cpus), precision)


def refresh(model: Callable[..., Any]) -> None:
    """Makes a model that was compiled with `freeze=True` prepare its weights again, on its next call.

    It is needed after a write through a raw pointer that was taken before the last call.
    """
    if not callable(model):
        raise Error(f"Cannot refresh {model!r}: pass what fuseline.compile or torch.compile returned.")
    from fuseline.compiler import modules
    from fuseline.runtime.frozen import prepared, weight_watch

    weight_watch.forget_readings()
    # If the model is not itself compiled, compiled code may be anywhere inside it, so all stores are cleared.
    for store in [backend.weights for backend in modules.backends_of(model)] or list(prepared.stores):
        store.clear()


def _compile(model: Any, options: Options) -> Any:
    if isinstance(model, staticmethod | classmethod):
        return type(model)(_compile(model.__func__, options))
    is_module_class = isinstance(model, type) and issubclass(model, torch.nn.Module)
    if not callable(model) or (isinstance(model, type) and not is_module_class):
        raise Error(f"Cannot compile {model!r}: pass a module, a module class, a function or a method.")
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise Error("Cannot compile TorchScript: pass the module or function that it was made from.")
    warn_of_unknown_variables()
    if is_disabled():
        return model
    if options.freeze and isinstance(model, torch.nn.Module):  # before a builder's thread takes such a heap
        heap.trim_loaders_beside([*model.parameters(), *model.buffers()])

    with collector.paused():
        from fuseline.compiler.capture import early_builds

        # The drivers build in the background while Dynamo is imported.
        early_builds.start_for_call([model], host.target(options.target, precision=options.precision))
        with torch_internals.relied_on():
            from fuseline.compiler import modules
            from fuseline.compiler.optimizers import steps

    if is_module_class:
        return modules.compile_class(model, options)
    if isinstance(model, torch.nn.Module):
        return modules.compile_module(model, options)
    if optimizer := steps.optimizer_of(model):
        return steps.compile_step(model, optimizer, options)
    return steps.compile_function(model, options)
