"""Builds many sources into one library, as a saved model needs."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fuseline import progress
from fuseline.runtime.build import cache, libraries
from fuseline.runtime.build.toolchain import Toolchain


def link(sources: Sequence[tuple[str, Toolchain]], linker: Toolchain) -> bytes:
    """Each source has its own flags. Their objects are cached, and built several at a time."""
    stop = threading.Event()

    def build_object(source: str, tools: Toolchain) -> bytes:
        entry = cache.path("kernels", cache.digest("object", source, tools.fingerprint))
        return cache.produce(entry, lambda: tools.build(source, stop, is_object=True), stop)

    with ThreadPoolExecutor(libraries.builder_count()) as pool:
        builds = [pool.submit(build_object, *unit) for unit in sources]
        try:
            with progress.step(
                lambda: f"building kernels, {sum(not build.done() for build in builds)} to go"
            ):
                objects = [build.result() for build in builds]
        finally:
            stop.set()  # after an error or Ctrl-C, this ends the other compilers
    return linker.build("", objects=objects)
