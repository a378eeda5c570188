"""Patches to how single ops are traced: their shapes, strides, decompositions and symbolic arithmetic."""
