"""The numerical core: a plan of elimination, and the two executors that run it.

Start at `solve.py`, whose functions take arrays and return arrays. `native/` is the executor for
CPUs, and `xla/` the one for accelerators. These words recur:

- A *row* is one chain, or one sample of an ensemble, in a batch.
- A *plan* is the order in which the states are eliminated (`plan.py`).
- *Wide* numbers have an exponent of their own, so they never underflow (`xla/wide.py`).
- A row is *sound* if plain floats solved it accurately. A *hard* row is not, and is solved again in
  wider numbers.
- A *slope* is a tangent or a cotangent.
"""
