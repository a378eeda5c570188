"""From the user's callable to a compiled one. `pipeline.py` is the compiler proper."""
