"""From an ATen graph to scheduled kernels. `compiler/pipeline.py` lists the passes in order."""
