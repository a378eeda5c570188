"""The compiled steps of PyTorch's optimizers."""
