"""Figures and names as people read them."""

from collections import Counter
from collections.abc import Iterable, Sized


def figure(number: float) -> str:
    """Writes about three digits, and never an exponent."""
    return f"{number:.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{figure(seconds * scale)} {unit}"


def scaled(amount: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if amount >= scale:
            return f"{figure(amount / scale)} {prefix}{unit}"
    return f"{amount:.0f} {unit}"


def counted(items: Sized | int, noun: str) -> str:
    count = items if isinstance(items, int) else len(items)
    return f"{count} {noun}{'' if count == 1 else 's'}"


def with_counts(names: Iterable[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in Counter(names).items())


def short(op: str) -> str:
    """An op without its overload, and without "aten."."""
    return (op.rpartition(".")[0] if op.count(".") == 2 else op).removeprefix("aten.")


def printable(text: str) -> str:
    """Escapes line breaks and a terminal's control characters."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
