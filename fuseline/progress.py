"""One line that says what long work is doing, on a terminal or in a notebook, and nowhere else."""

import contextvars
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

QUIET_SECONDS, REFRESH_SECONDS = 2.0, 0.25

Text = str | Callable[[], str]

_steps: contextvars.ContextVar[list[Text] | None] = contextvars.ContextVar("fuseline_steps", default=None)


class _Terminal:
    def __init__(self) -> None:
        self.stream, self.width = sys.stderr, 0

    def show(self, line: str) -> None:
        line = line[: shutil.get_terminal_size().columns - 1]
        # The cursor goes back, so that whatever else is printed replaces the line.
        print(line.ljust(self.width), end="\r", file=self.stream, flush=True)
        self.width = len(line)


class _Notebook:
    def __init__(self) -> None:
        self.output: Any = None

    def show(self, line: str) -> None:
        content = {"text/plain": line}
        if self.output is None:
            self.output = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self.output.update(content, raw=True)


@contextmanager
def step(text: Text) -> Iterator[None]:
    """Steps nest. The line appears once the outermost has lasted a while, and vanishes when it ends."""
    if (steps := _steps.get()) is not None:
        steps.append(text)
        try:
            yield
        finally:
            steps.pop()
        return
    token, ended, ticker = _steps.set(steps := [text]), threading.Event(), None
    try:
        if screen := _screen():
            # The context tells a notebook which cell this is.
            arguments = (_tick, screen, steps, ended)
            ticker = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
            ticker.start()
        yield
    finally:
        _steps.reset(token)
        ended.set()
        if ticker:
            ticker.join()


def _screen() -> _Terminal | _Notebook | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook()
    with suppress(AttributeError, ValueError):  # there may be no stream, or a closed one
        if sys.stderr.isatty():
            return _Terminal()
    return None


def _tick(screen: _Terminal | _Notebook, steps: list[Text], ended: threading.Event) -> None:
    start = time.monotonic()
    if ended.wait(QUIET_SECONDS):
        return
    with suppress(OSError, ValueError):  # the terminal has gone
        while True:  # at least once, or a notebook would get an output just to have it cleared
            texts = dict.fromkeys(text if isinstance(text, str) else text() for text in (steps[0], steps[-1]))
            screen.show(f"Fuseline: {', '.join(texts)} ({time.monotonic() - start:.0f} s)")
            if ended.wait(REFRESH_SECONDS):
                break
        screen.show("")
