"""The C++ library that generated kernels call."""

from pathlib import Path

FOLDER = Path(__file__).parent
