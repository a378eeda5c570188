"""A measurement for `take_turns` that misbehaves as its name says. It imports no PyTorch, to start soon."""

import os
import time


def measurement(name):
    if name == "raises":
        raise ValueError("no such kernel")
    if name == "crashes":
        os._exit(7)
    if name == "hangs":
        time.sleep(600)
    ready = time.monotonic()
    yield None
    if name == "crashes in its turn":
        os._exit(9)
    start = time.monotonic()
    time.sleep(0.05)
    yield ready, start, time.monotonic()
