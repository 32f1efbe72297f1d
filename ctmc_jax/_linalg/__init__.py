"""The numerical core: one linear solve, its derivatives, and the two executors that run it.

Start at `solve.py`, whose functions take arrays and return arrays, and then read `derivative.py`.
`native/` calls the C++ kernel on a CPU, `xla/` runs anywhere, and `executor.py` chooses. These
words recur:

- A *row* is one chain, or one sample of an ensemble, in a batch.
- A *plan* is the order in which the states are eliminated (`plan.py`).
- *Wide* numbers have an exponent of their own, so they never underflow (`xla/wide.py`).
- A row is *sound* if plain floats solved it accurately. If not, it is solved again in wide numbers.
"""

from ctmc_jax._linalg import accurate, executor, legal, masks, shards, solve, transient
from ctmc_jax._linalg.derivative import Arrays, Field
from ctmc_jax._linalg.executor import Executor, read_backend
from ctmc_jax._linalg.graph import (
    Dense,
    Graph,
    Sparse,
    first_axis_last,
    largest,
    last_axis_first,
    total,
)
from ctmc_jax._linalg.groups import Groups, offsets, ranks
from ctmc_jax._linalg.native import call, library, tables
from ctmc_jax._linalg.native.fronts import Iteration
from ctmc_jax._linalg.plan import IndexTable, Pattern
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.blocks import Cost
from ctmc_jax._linalg.xla.factors import cost as elimination_cost
from ctmc_jax._linalg.xla.limit import limit

__all__ = [
    "Arrays",
    "Cost",
    "Dense",
    "Executor",
    "Field",
    "Graph",
    "Groups",
    "IndexTable",
    "Iteration",
    "Pattern",
    "Scaled",
    "Sparse",
    "accurate",
    "call",
    "elimination_cost",
    "executor",
    "first_axis_last",
    "largest",
    "last_axis_first",
    "legal",
    "library",
    "limit",
    "map_rows",
    "masks",
    "offsets",
    "ranks",
    "read_backend",
    "shards",
    "solve",
    "tables",
    "total",
    "transient",
]
