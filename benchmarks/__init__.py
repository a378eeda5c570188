"""Times Fuseline against eager PyTorch and its peers: `python -m benchmarks --help`."""
