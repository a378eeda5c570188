"""Fake quantization for training and calibration, conversion to int8, and weights of 4 or 8 bits."""

from fuseline.quantization.api import calibrate, convert, load, prepare, quantize_weights
from fuseline.quantization.modules import FakeQuantize

__all__ = ["FakeQuantize", "calibrate", "convert", "load", "prepare", "quantize_weights"]
