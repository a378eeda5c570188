"""Rewrites of ATen graphs, between AOTAutograd and lowering, and the tools that they share."""
