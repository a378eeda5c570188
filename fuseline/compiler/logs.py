"""Turns on the loggers that FUSELINE_LOG names."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.compiler.options import parse_choices
from fuseline.diagnostics.explain import compilations

FORMS = ("graph", "passes", "ir", "fusion", "code")  # these print the program as it is compiled
TOPICS = (*FORMS, "cache", "timing")


class _StandardError(logging.Handler):
    """Unlike StreamHandler, follows `sys.stderr` when a notebook or a test replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"[{record.name}] {self.format(record)}", file=sys.stderr)


_HANDLER = _StandardError()


def logger(topic: str) -> logging.Logger:
    return logging.getLogger(f"fuseline.{topic}")


def configure() -> None:
    chosen = parse_choices("log topic", TOPICS, "FUSELINE_LOG", os.environ.get("FUSELINE_LOG", ""))
    # An application that logs at INFO has not thereby asked for pages of generated code.
    if (parent := logging.getLogger("fuseline")).level == logging.NOTSET:
        parent.setLevel(logging.WARNING)
    for topic in TOPICS:
        if topic in chosen:
            logger(topic).addHandler(_HANDLER)
            logger(topic).setLevel(logging.INFO)
        elif _HANDLER in logger(topic).handlers:
            logger(topic).removeHandler(_HANDLER)
            logger(topic).setLevel(logging.NOTSET)


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    with compilations.step(step):
        yield
    log_time(step, start)


def log_time(step: str, start: float) -> None:
    logger("timing").info("%s: %.3f s", step, time.perf_counter() - start)
