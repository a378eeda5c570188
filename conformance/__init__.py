"""Runs the catalogues of torch.testing._internal through `fuseline.compile`: see docs/coverage.md."""
