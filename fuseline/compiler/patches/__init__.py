"""Changes to PyTorch while it traces for us, where tracing would give a wrong answer or a slower graph."""
