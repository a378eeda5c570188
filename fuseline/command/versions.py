"""Fuseline's own version."""

from importlib import metadata


def own_version() -> str:
    try:
        return metadata.version("fuseline")
    except metadata.PackageNotFoundError:
        return "from a checkout that is not installed"
