"""`fuseline.export`: `torch.export` as a second front end, and the folder of a saved model as its output."""
