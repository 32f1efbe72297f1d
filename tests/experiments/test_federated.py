import dataclasses
import json

import numpy as np
import pytest
import scipy.stats
from sklearn.linear_model import LogisticRegression

from experiments import __main__ as command
from experiments import clients, federated
from experiments.data.dataset import Split
from experiments.data.loading import load
from experiments.errors import UsageError
from experiments.scoring import RULES
from experiments.store import Store

# The third client holds nothing.
COUNTS = np.array([[9, 1, 5, 3, 0, 0], [0, 0, 2, 7, 1, 8], [0, 0, 0, 0, 0, 0]])


def untrained():
    return federated.Federation(clients.untrained(3, 6, 8, 6, np.random.default_rng(0)), COUNTS)


def forward(networks, k, inputs):
    hidden = np.maximum(inputs @ networks["hidden"][k] + networks["hidden_bias"][k], 0)
    return hidden @ networks["output"][k] + networks["output_bias"][k]


@pytest.mark.slow
def test_the_smoke_preset_goes_from_archive_to_table_and_is_not_trained_twice(
    archives, data_dir, tmp_path, monkeypatch
):
    line = ["federated", "--preset", "smoke", "--concentration", "0.2"]
    line += map(str, ["--archives", archives, "--data-dir", data_dir, "--run", tmp_path])
    command.main(line)
    tables = (tmp_path / "tables.md").read_text()
    measured = json.loads((tmp_path / "results.json").read_text())["measurements"]["rows"]
    assert f"| fine-tuning | {np.mean(measured['20']['fine-tuning']['top1']):.1f} ± " in tables

    # The chain of the definition, from the stored weights, solved densely.
    test = federated.shrink(load(federated.SMOKE.data, data_dir, archives).test)
    for seed in range(2):
        kept = np.load(tmp_path / f"seed-{seed}/clients.npz")
        assert kept["counts"].sum(axis=0).tolist() == [15] * 10
        for method, power in (("ctmc", 0), ("ctmc with the prior", 1)):
            rates = np.zeros((len(test), 10, 10))
            for k, counts in enumerate(kept["counts"]):
                odds = np.exp(forward(kept, k, test.inputs), dtype=float) * (counts > 0)
                odds /= np.maximum(counts, 1) ** power
                rates += (counts > 0)[:, None] * (odds / odds.sum(axis=1, keepdims=True))[:, None]
            generators = rates - rates.sum(axis=2, keepdims=True) * np.eye(10)
            probs = np.linalg.inv(generators + 1).sum(axis=1)
            loss = -np.log(probs[np.arange(len(test)), test.labels]).mean()
            assert measured["0"][method]["log_loss"][seed] == pytest.approx(loss, abs=2e-4)

    monkeypatch.delattr(clients, "_descend")
    command.main(line)
    assert (tmp_path / "tables.md").read_text() == tables


@pytest.mark.parametrize(
    "flag", ["--seeds 1", "--concentration 0.0", "--tuning-steps 0", "--data.name cifar100"]
)
def test_a_bad_setting_is_refused_before_any_data_is_read(flag, monkeypatch):
    monkeypatch.delattr(command, "load")
    with pytest.raises(SystemExit, match=f"is '?{flag.split()[1]}'?, but must be"):
        command.main(["federated", *flag.split()])


@pytest.mark.parametrize("rows", [11, 61])
def test_a_validation_set_that_the_folds_or_the_data_cannot_give_is_refused(rows, blobs, tmp_path):
    config = dataclasses.replace(federated.SMOKE, rows=(rows,))
    with pytest.raises(UsageError, match=r"must be from 12, .* to 60"):
        federated.run(config, blobs, Store(tmp_path, config, ""))


@pytest.mark.parametrize("concentration", [0.1, 1.0])
def test_each_row_goes_to_one_client_in_shares_with_the_dirichlet_s_variance(concentration):
    labels = np.arange(100_000) % 500
    holdings = clients.deal(labels, 5, concentration, np.random.default_rng(0))
    assert np.array_equal(np.sort(np.concatenate(holdings)), np.arange(len(labels)))
    shares = np.array([np.bincount(labels[own], minlength=500) for own in holdings]) / 200
    expected = scipy.stats.dirichlet([concentration] * 5).var()[0]
    assert shares.var(axis=1).mean() == pytest.approx(expected, rel=0.1)


def test_a_client_learns_from_its_own_rows_and_touches_no_class_that_it_has_not_seen(blobs):
    before, seen, split = untrained().networks, COUNTS > 0, blobs.train
    holdings = [np.flatnonzero(own[split.labels]) for own in seen]
    batches = clients.draw(holdings, 100, 8, np.random.default_rng(0))
    after = clients.train_alone(before, split, batches, seen, 0.05)
    for k, own in enumerate(holdings[:2]):
        answers = np.where(seen[k], forward(after, k, split.inputs[own]), -np.inf).argmax(axis=1)
        assert np.array_equal(answers, split.labels[own])
    assert np.array_equal(after["output_bias"] != 0, seen)
    assert np.array_equal(after["hidden"][2], before["hidden"][2])


@pytest.mark.parametrize(("folds", "kept"), [(3, 4), (9, 5)])
def test_cross_validation_prefers_a_modest_guess_to_a_memory_and_to_a_nan(folds, kept):
    labels = np.repeat([0, 1, 2], [7, 6, 9])
    rows = federated.balanced(labels, np.random.default_rng(0))
    assert len(set(rows)) == 18
    assert labels[rows].tolist() == [0, 1, 2] * 6

    def predict(setting, learnt):
        assert np.bincount(labels[rows][learnt]).tolist() == [kept] * 3
        right = np.full(18, {"nan": np.nan, "memory": 0.3, "modest": 0.4}[setting])
        right[learnt] = 0.999 if setting == "memory" else 0.4
        return np.log(np.where(np.eye(3)[labels[rows]], right[:, None], (1 - right[:, None]) / 2))

    settings = ["nan", "memory", "modest"]
    assert federated.cross_validate(settings, predict, labels[rows], folds) == "modest"


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_stacking_is_scikit_learn_s_at_settings_that_the_test_labels_do_not_move(blobs):
    federation, test = untrained(), blobs.test
    found = federated.stack(federated.SMOKE, federation, blobs.validation, test)
    known, unknown = (
        federated.stacking_features(federation, split)[found["features"]]
        for split in (blobs.validation, test)
    )
    model = LogisticRegression(C=found["c"]).fit(known, blobs.validation.labels)
    loss = -model.predict_log_proba(unknown)[np.arange(len(test)), test.labels].mean()
    assert found["log_loss"] == pytest.approx(loss, rel=0.01)

    wrong = Split(test.inputs, (test.labels + 1) % 6)
    misled = federated.stack(federated.SMOKE, federation, blobs.validation, wrong)
    assert (misled["features"], misled["c"]) == (found["features"], found["c"])


@pytest.mark.slow
def test_fine_tuning_through_the_solve_teaches_untrained_clients(blobs):
    config = dataclasses.replace(federated.SMOKE, tuning_rates=(1e-9, 0.05), tuning_steps=100)
    found = federated.fine_tune(config, untrained(), blobs.validation, blobs.test, 0)
    assert (found["rate"], found["top1"]) == (0.05, 0)


def test_differences_are_paired_by_seed():
    errors, gaps = np.array([10.0, 30.0, 20.0, 50.0]), np.array([1.0, 2.0, 2.0, 4.0])

    def scores(names, values):
        return {name: {"top1": values, "log_loss": values} for name in names}

    rules = [*RULES, *(f"{rule} with the prior" for rule in RULES), federated._POOLED]
    learnt = scores([*federated._FITS, federated._ALONE, "fine-tuning"], errors)
    learnt |= scores(["logistic stacking"], errors - gaps)
    rows = federated.tables({0: scores(rules, errors), 100: learnt})["differences"].rows
    low, high = scipy.stats.ttest_rel(errors, errors - gaps).confidence_interval()
    assert ["fine-tuning", "logistic stacking", f"+2.2 ± {(high - low) / 2:.1f}"] in rows
