"""Where tracing by Dynamo or AOTAutograd would give another answer than eager, or a slower graph."""
