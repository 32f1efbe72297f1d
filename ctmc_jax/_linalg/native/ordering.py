"""Orders the states of an undirected graph, in compressed rows, so that elimination adds few edges.

It also runs as a script, so it imports nothing of ctmc_jax.
"""

import importlib.util
import io
import os
import subprocess
import sys

import numpy as np


def ranks(starts: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Each state's place in the order."""
    if importlib.util.find_spec("pymetis"):
        import pymetis

        rows = (x.astype(pymetis.zero_copy_dtype()) for x in (starts, neighbours))
        return np.asarray(pymetis.nested_dissection(pymetis.CSRAdjacency(*rows))[1])
    from scipy.sparse import csc_array, diags_array, linalg

    # SciPy gives its minimum-degree order only with a factorisation. This incomplete one drops
    # every entry, so it is cheap.
    graph = csc_array((np.ones(len(neighbours)), neighbours, starts), (len(starts) - 1,) * 2)
    matrix, options = (diags_array(graph.sum(0) + 1) - graph).tocsc(), {"SymmetricMode": True}
    return linalg.spilu(matrix, 1, 1, permc_spec="MMD_AT_PLUS_A", options=options).perm_c


def ranks_apart(starts: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """`ranks`, in a process that Ctrl-C ends. METIS holds the GIL, so a thread would not do."""
    np.savez(given := io.BytesIO(), starts=starts, neighbours=neighbours)
    paths = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        found = subprocess.check_output(
            [sys.executable or "", "-P", __file__],
            input=given.getvalue(),
            stderr=subprocess.PIPE,
            env=paths,
        )
        return np.frombuffer(found[-8 * (len(starts) - 1) :], np.int64)
    except (OSError, subprocess.CalledProcessError):  # Python may be embedded, or unable to fork.
        return ranks(starts, neighbours)


if __name__ == "__main__":
    order = ranks(**np.load(io.BytesIO(sys.stdin.buffer.read())))
    sys.stdout.buffer.write(order.astype(np.int64).tobytes())
