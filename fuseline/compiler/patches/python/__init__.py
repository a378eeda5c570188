"""Keeps the meaning of Python while Dynamo traces it. What cannot be traced faithfully is a graph break."""
