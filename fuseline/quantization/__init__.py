"""Fake quantization for training and calibration, and conversion to int8."""

from fuseline.quantization.api import calibrate, convert, load, prepare
from fuseline.quantization.modules import FakeQuantize

__all__ = ["FakeQuantize", "calibrate", "convert", "load", "prepare"]
