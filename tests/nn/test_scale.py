import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ctmc_jax import nn

PROGRAM = Path(__file__).with_name("hosts.py")
hosts = types.SimpleNamespace(**runpy.run_path(str(PROGRAM)))


def assert_close(model, expected):
    def numbers(model):
        return jax.tree.leaves(nnx.state(model, (nnx.Param, nnx.BatchStat)))

    for ours, theirs in zip(numbers(model), numbers(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def assert_same_run(log, best, expected):
    assert [report["skipped"] for report in log] == [0, 0, 1, 1, 1]
    for ours, theirs in zip(log, expected.log, strict=True):
        assert ours["training"] == pytest.approx(theirs["training"], rel=1e-5)
        assert ours["validation"] == pytest.approx(theirs["validation"], rel=1e-5)
    assert expected.best_step > 0
    assert_close(best, expected.best)


@pytest.fixture(scope="module")
def on_one_device():
    return hosts.finetune(hosts.rows)


@pytest.mark.slow
@pytest.mark.four_devices
def test_an_explicit_mesh_gives_the_result_of_one_device(on_one_device, tmp_path):
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        run = hosts.finetune(lambda step: jax.device_put(hosts.rows(step), jax.P("rows")), tmp_path)
    assert len(run.best.members[1].kernel[...].devices()) == 4
    assert_same_run(run.log, run.best, on_one_device)


@pytest.mark.slow
def test_two_processes_resume_to_the_result_of_one_device(on_one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would send even loopback traffic through a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(PROGRAM.parents[2])}
    with contextlib.ExitStack() as cleanup:
        processes = []
        for index in "01":
            command = [sys.executable, PROGRAM, address, "2", index, tmp_path]
            processes.append(cleanup.enter_context(subprocess.Popen(command, env=env)))
            cleanup.callback(processes[-1].kill)
        assert [process.wait(timeout=600) for process in processes] == [0, 0]

    log = json.loads((tmp_path / "metrics.json").read_text())["log"]
    assert_same_run(log, nn.load_best(hosts.build(), tmp_path), on_one_device)


class Remat(nnx.Module):
    def __init__(self, member):
        self.member = member

    @nnx.remat
    def __call__(self, x):
        return self.member(x)


@pytest.mark.slow
def test_rematerialisation_and_accumulation_give_the_result_of_whole_batches():
    def build(wrap):
        rngs = nnx.Rngs(0)
        return nn.Ensemble([wrap(nnx.Linear(4, n, rngs=rngs)) for n in (3, 2)], hosts.COVERAGE)

    def loss_fn(model, batch):
        return nn.cross_entropy(model(batch[0], rule="m-mean"), batch[1])

    def halves(step):
        return [np.split(array, 2)[step % 2] for array in hosts.rows(2 + step // 2)]

    whole, frugal = build(lambda member: member), build(Remat)
    nn.train(whole, hosts.SGD, loss_fn, lambda step: hosts.rows(2 + step), steps=3)
    nn.train(frugal, optax.MultiSteps(hosts.SGD, 2), loss_fn, halves, steps=6)
    assert_close(frugal, whole)
