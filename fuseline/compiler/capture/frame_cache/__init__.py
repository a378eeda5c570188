"""Whole frames, as Dynamo rewrote them, so that a warm start traces nothing.

Guards say when a rewritten frame gives eager's answer. They hold addresses, which mean nothing in another
process. So a record has a description of all that each guard expects. If a new frame is described in the same
words, the guards are built anew for its objects. A frame that depends on anything that cannot be described is
not recorded.
"""
