"""Every version of each format must keep opening. Never write `stored/` again: add to it."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import softmax

from benchmarks import results
from ctmc_jax import nn
from ctmc_jax._cli import main
from experiments import members, report
from experiments.data import loading
from experiments.data.dataset import Dataset, Split, predict
from experiments.members import Member, Recipe
from experiments.store import Store

RECIPE = Recipe("head", "sgd", 0.1, 0.0, 2, steps=2, checkpoints=False)
ROWS = Split(np.eye(2, dtype=np.float32), np.arange(2, dtype=np.int32))
DATASET = Dataset(ROWS, ROWS, ROWS, 2)


@dataclasses.dataclass(frozen=True)
class Config:
    recipe: Recipe = RECIPE


class Scalar(nnx.Module):
    def __init__(self):
        self.value = nnx.Param(np.float32(0))


def train(directory, batches, rate=0.5, steps=3):
    """Each step halves the distance to 8."""

    def loss(model, target):
        return (model.value[...] - target) ** 2 / 2

    return nn.train(Scalar(), optax.sgd(rate), loss, batches, steps=steps, directory=directory)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")


@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_a_run_that_stopped_after_two_steps_loads_and_resumes(stored, name):
    assert nn.load_best(Scalar(), stored / name).value[...] == 6
    run = train(stored / name, {0: 8.0, 2: 8.0}.get)
    assert run.best.value[...] == 7
    assert [entry["training"]["loss"] for entry in run.log[1:]] == [32, 8, 2]
    assert json.loads((stored / name / "run.json").read_text())["version"] == 2
    assert train(stored / name, {0: 8.0, 3: 8.0}.get, steps=4).best.value[...] == 7.5


@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_a_stored_run_is_not_rewritten_by_loading_it_or_by_another_optimizer(stored, name):
    before = (stored / name / "run.json").read_bytes()
    assert train(stored / name, {0: 8.0}.get, steps=2).best.value[...] == 6
    with pytest.raises(ValueError, match="differs in its hyperparameters"):
        train(stored / name, {0: 8.0}.get, rate=0.25)
    assert (stored / name / "run.json").read_bytes() == before


def test_an_experiment_s_member_gives_the_logits_that_were_kept(stored, monkeypatch):
    monkeypatch.delattr(members, "train")
    store, member = Store(stored / "experiment-1", Config(), "digest"), Member("a", (0, 1), RECIPE)
    kept = member.logits(DATASET, store)["test"]
    np.testing.assert_allclose(predict(member.network(DATASET, store), ROWS), kept, atol=1e-6)


def test_features_and_results_load(stored):
    features = loading._FEATURES.load_arrays(stored / "features-1.npz")
    np.testing.assert_array_equal(features["features"], np.eye(2))
    measured = report.RESULTS.load_json(stored / "experiment-1" / "results.json")["measurements"]
    assert measured == {"top1": [12.5]}
    result = results.load(stored / "benchmarks-1.json")["group"]["case"]
    assert (result.seconds("ours"), result.get("ours").error.relative) == (2e-6, 1e-7)


@pytest.mark.parametrize("name", ["fit-1.json", "fit-2.json", "fit-3.json"])
def test_a_fit_applies_to_the_files_that_it_was_made_from(stored, name, monkeypatch):
    """Version 1 has the classes as its release read these headers: `3.0` and `3`, and `"2.0"`."""
    monkeypatch.chdir(stored)
    Path("a.csv").write_text("id,1.0,2.0,3.0\nx,.7,.1,.2\n")
    Path("b.csv").write_text('id, "2.0",3,4.0\nx,.2,.4,.4\n')
    with pytest.raises(SystemExit, match="0"):
        main(["combine", "a.csv", "b.csv", "--fitted", name, "-o", "out.csv"])
    saved, sums, joined, centred = json.loads(Path(name).read_text()), np.zeros(4), [], []
    for k, probs in enumerate([[7, 1, 2], [2, 4, 4]]):
        entry = saved["classifiers"][k]
        logits = np.log(probs) / entry["temperature"] + entry.get("bias", 0)
        sums[k : k + 3] += entry["weight"] * softmax(logits)
        joined += list(softmax(logits))
        centred += list((logits - logits.mean()) / 10)
    if stack := saved.get("stack"):
        sums *= np.exp(np.dot(joined, stack["probs"]) + np.dot(centred, stack["log_probs"]))
    got = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=range(3, 7))
    np.testing.assert_allclose(got, sums / sums.sum(), rtol=1e-5)
