"""Passes from stages to stages. `compiler/pipeline.py` gives their order, with the reasons."""
