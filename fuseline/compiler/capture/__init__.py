"""Dynamo: which frames are traced, under which settings, and what becomes of each captured graph."""
