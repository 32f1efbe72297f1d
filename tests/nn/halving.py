"""A run whose every step halves the distance to 1, and programs that put its directory to the test.

python halving.py hang DIRECTORY
python halving.py race DIRECTORY ADDRESS COUNT INDEX ROUNDS
"""

import os
import random
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ctmc_jax import nn
from ctmc_jax._base import storage

HALVING = optax.sgd(0.5)


class Scalar(nnx.Module):
    def __init__(self):
        self.value = nnx.Param(np.float32(0))


def distance(model, target):
    return ((model.value[...] - target) ** 2).mean() / 2


def train(directory, steps=3, before=lambda step: None, target=1.0, tx=HALVING):
    """The last value. `before(step)` is called ahead of each step."""

    def batches(step):
        before(step)
        return target

    run = nn.train(Scalar(), tx, distance, batches, steps=steps, directory=directory)
    return float(run.best.value[...])


def hang(directory):
    """Stops halfway through writing the log of step 2, with a forked worker, until it is killed."""

    def stall(_):
        if os.fork() == 0:
            print("stalled", flush=True)
        sys.stdin.read()
        os._exit(0)

    def before(step):
        if step == 1:
            storage.shutil.copymode = lambda source, _: (
                stall(source) if Path(source).name == "metrics.json" else None
            )

    train(directory, before=before)


def race(directory, address, count, index, rounds):
    """Interrupts, resumes, loads and extends runs, with process 0 slow to write its files."""
    jax.distributed.initialize(
        address,
        int(count),
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    ones = np.ones(jax.local_device_count(), np.float32)
    target = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), ones)
    save_json, rng, other = storage.Format.save_json, random.Random(0), optax.sgd(0.25)

    def slowly(*args):
        time.sleep(rng.choice([0, 0.02, 0.2]))
        if args[1].parent.name == "full" and args[1].name == "metrics.json":
            raise OSError("No space left")
        save_json(*args)

    def interrupt(step):
        if step == 1:
            raise InterruptedError

    def best(folder):
        model = Scalar()
        model.value = nnx.Param(jax.device_put(np.float32(0), jax.NamedSharding(mesh, jax.P())))
        return float(nn.load_best(model, folder).value[...])

    storage.Format.save_json = slowly
    for repeat in range(int(rounds)):
        folder = Path(directory, str(repeat))
        with pytest.raises(InterruptedError):
            train(folder, 2, interrupt, target)
        assert train(folder, 2, target=target) == 0.75
        assert best(folder) == 0.75
        with pytest.raises(ValueError, match="holds another run"):
            train(folder, 2, target=target, tx=other)
        assert train(folder, 3, target=target) == 0.875
        assert best(folder) == 0.875

    # What process 0 alone meets is raised by all, or the others would wait for ever.
    with pytest.raises(OSError, match="No space left"):
        train(Path(directory, "full"), target=target)
    with pytest.raises(ValueError, match="in use by another run"):
        train(Path(directory, "held"), target=target)


if __name__ == "__main__":
    {"hang": hang, "race": race}[sys.argv[1]](*sys.argv[2:])
