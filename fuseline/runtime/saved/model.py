"""`fuseline.load`, and the model that it gives."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from fuseline import errors
from fuseline.errors import Error
from fuseline.native import constants
from fuseline.runtime.saved import arrays, manifest, trees
from fuseline.target import CPUS

_MOST_THREADS = 1024
# Saved libraries hold these numbers, so they are part of the format.
_ERRORS = {
    constants.SAVED_REFUSED: Error,
    constants.SAVED_OUT_OF_MEMORY: errors.OutOfMemoryError,
    constants.INDEX_OUT_OF_RANGE: errors.IndexOutOfRangeError,
    constants.DIVISION_BY_ZERO: errors.DivisionByZeroError,
}

_Open = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p)
_Close = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_MakeFunction = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)


class _Opened(ctypes.Structure):
    """A `fuseline_model` of native/saved/fuseline.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("input_count", "output_count", "threads")),
        *((name, ctypes.c_void_p) for name in ("describe", "run", "close")),
    )


def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> "SavedModel":
    """Loads a model that `fuseline.export` has saved. It is native code: load only what you trust.

    Args:
        threads: how many threads each call uses; by default the cores that the process may use.
    """
    if threads is not None and not (type(threads) is int and 0 < threads <= _MOST_THREADS):
        raise Error(f"threads must be a number from 1 to {_MOST_THREADS}, or None, not {threads!r}.")
    return SavedModel(manifest.folder_of(folder), threads)


class SavedModel:
    """Call it as the model was called. NumPy arrays give arrays, and tensors give tensors."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self._arguments = folder, threads
        described = manifest.read(folder)
        try:
            self.cpu, library, address = _open(folder, described, threads or 0)
        except Error:  # an export may have replaced the files since the plan was read
            self.cpu, library, address = _open(folder, described := manifest.read(folder), threads or 0)
        opened = _Opened.from_address(address)
        self.threads: int = opened.threads
        weakref.finalize(self, _Close(opened.close), address).atexit = False

        self._inputs = [(given["name"], given["dtype"]) for given in described["inputs"]]
        self._is_ordered = described["is_ordered"]
        self._output_types = [output["dtype"] for output in described["outputs"]]
        self._parameters, self._build = described["parameters"], trees.builder(described["result"])
        formats = tuple(
            np.empty(0, arrays.storage_type(dtype)).data.format.encode() for _, dtype in self._inputs
        )
        state = address, np.empty, _raise, formats, tuple(map(arrays.storage_type, self._output_types))
        self._run = _MakeFunction(("fuseline_function", library))(state)
        # Whether arrays that are passed by position can go straight to the library, and its outputs back.
        self._is_direct = "bfloat16" not in (*self._output_types, *dict(self._inputs).values()) and all(
            parameter["position"] == at and "tensor" in parameter["tree"]
            for at, parameter in enumerate(self._parameters)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_direct and not kwargs and (outputs := self._run(*args)) is not None:
            return self._build(outputs)
        leaves = trees.flatten_call(self._parameters, self._is_ordered, args, kwargs)
        outputs = self._run(
            *(arrays.as_input(leaf, *given) for leaf, given in zip(leaves, self._inputs, strict=True))
        )
        convert = arrays.as_tensor if any(map(arrays.is_tensor, leaves)) else arrays.as_array
        return self._build(list(map(convert, outputs, self._output_types)))

    def __reduce__(self) -> Any:
        """Another process loads the folder again."""
        return SavedModel, self._arguments

    def __repr__(self) -> str:
        return f"<saved model {str(self._arguments[0])!r} for {self.cpu}, on {self.threads} threads>"


def _open(folder: Path, described: manifest.Manifest, threads: int) -> tuple[str, ctypes.CDLL, int]:
    """The best kind of CPU that this machine can run, its library, and the address of its model."""
    machine, identity = os.uname().machine, described["id"]
    weights = manifest.whole_file(folder, described, manifest.weights_name(identity))
    reason = f"The model was exported for {', '.join(described['cpus'])}, but this CPU is {machine}."
    for cpu in (cpu for cpu in described["cpus"] if cpu in CPUS and CPUS[cpu].architecture == machine):
        path = manifest.whole_file(folder, described, manifest.library_name(cpu, identity))
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"Cannot load {path}: {error}") from None
        message = ctypes.create_string_buffer(constants.SAVED_ERROR_BYTES)
        if address := _Open(("fuseline_open", library))(os.fsencode(weights), threads, message):
            return cpu, library, address
        reason = message.value.decode(errors="replace")
    raise Error(reason)


def _raise(failure: int, message: bytes) -> NoReturn:
    raise _ERRORS.get(failure, errors.InvalidValueError)(message.decode(errors="replace"))
