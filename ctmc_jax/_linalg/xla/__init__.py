"""The executor for accelerators: a straight-line XLA program. The batch is the last axis."""
