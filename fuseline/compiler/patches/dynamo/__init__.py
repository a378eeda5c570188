"""Patches to Dynamo: what it guards on, which functions it traces, and what it does to other threads."""
