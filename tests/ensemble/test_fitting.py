import dataclasses
import json

import jax
import numpy as np
import pytest
from reference import assert_log_close, log_ctmc, slope

import ctmc_jax as cj
from ctmc_jax._cli import digits

COVERAGE = digits.COVERAGE
SPLIT = digits.load_split()
LABELS = SPLIT.validation.labels


@pytest.fixture(scope="module")
def specialists():
    """The demo's logits, on the validation rows and on the held-out rows."""
    ensemble = digits.train_specialists(SPLIT)
    return [jax.device_get(ensemble.logits(rows.images)) for rows in SPLIT[1:]]


@pytest.fixture(scope="module")
def fitted(specialists):
    return cj.fit(COVERAGE, LABELS, logits=specialists[0], regularisation=1)


def dense_log_probs(logits, weights=None, temperature=(1,) * 5):
    tempered = [np.float64(z) / t for z, t in zip(logits, temperature, strict=True)]
    return log_ctmc(COVERAGE, np.concatenate(tempered, -1), weights)


def held_out_error(log_probs):
    return np.mean(np.argmax(log_probs, -1) != SPLIT.held_out.labels)


def losses(log_probs, labels=LABELS):
    return -log_probs[np.arange(len(labels)), labels]


def noise(logits, rng):
    return np.float32(logits.std() * rng.normal(size=logits.shape))


def overconfident(logits, rng):
    return 10 * logits


@pytest.mark.parametrize("damage", [noise, overconfident])
@pytest.mark.slow
def test_fitting_wins_back_most_of_what_a_bad_specialist_loses(specialists, damage):
    rng, plain, repaired = np.random.default_rng(0), [], []
    for bad in range(5):
        validation, held_out = (
            [damage(z, rng) if k == bad else z for k, z in enumerate(logits)]
            for logits in specialists
        )
        fitted = cj.fit(COVERAGE, LABELS, logits=validation)
        plain.append(held_out_error(dense_log_probs(held_out)))
        repaired.append(held_out_error(fitted.combine(logits=held_out).log_probs))
        fixed = cj.fit(COVERAGE, LABELS, logits=validation, regularisation=1)
        assert (fixed.weights.argmin() if damage is noise else fixed.temperature.argmax()) == bad
    healthy = held_out_error(dense_log_probs(specialists[1]))
    print(f"held-out error: {np.mean(plain):.2%} plain, {np.mean(repaired):.2%} fitted")
    assert np.mean(plain) > healthy + 0.01
    assert np.mean(repaired) < (np.mean(plain) + healthy) / 2


def test_fitting_does_healthy_specialists_no_harm(specialists):
    fitted = cj.fit(COVERAGE, LABELS, logits=specialists[0])
    plain, labels = dense_log_probs(specialists[1]), SPLIT.held_out.labels
    tuned = np.asarray(fitted.combine(logits=specialists[1]).log_probs)
    print(f"held-out error: {held_out_error(plain):.2%} plain, {held_out_error(tuned):.2%} fitted")
    assert held_out_error(tuned) <= held_out_error(plain) + 0.005  # two images
    assert (
        losses(tuned, labels).mean() <= losses(plain, labels).mean() + 1e-6
    )  # It may be the same.


def test_the_fit_is_a_stationary_point_of_the_dense_objective(specialists, fitted):
    def objective(logs):
        weights, temperature = np.exp(logs).reshape(2, 5)
        return losses(dense_log_probs(specialists[0], weights, temperature)).sum() + logs @ logs / 2

    logs = np.log(np.concatenate([fitted.weights, fitted.temperature], dtype=float))
    assert max(abs(slope(objective, logs, axis)) for axis in np.eye(10)) < 0.05
    assert fitted.plain_log_loss == pytest.approx(objective(0 * logs) / 400, rel=1e-4)
    assert fitted.log_loss == pytest.approx((objective(logs) - logs @ logs / 2) / 400, rel=1e-4)


def test_strong_regularisation_gives_the_plain_rule_without_compiling(specialists, fitted, caplog):
    with jax.log_compiles():
        held = cj.fit(COVERAGE, LABELS, logits=specialists[1], regularisation=1e7)
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose([held.weights, held.temperature], 1, atol=1e-3)


def test_missing_outputs_are_masked_and_hopeless_rows_are_left_out(specialists):
    logits, mask = [z.copy() for z in specialists[0]], np.ones((400, 5), bool)
    mask[:100, 2] = False
    options = {"weights": mask, "regularisation": 1}
    expected = cj.fit(COVERAGE, np.r_[LABELS[:397], -1, -1, -1], logits=logits, **options)

    logits[2][:100] = np.nan
    logits[0][398] = np.nan
    for z, domain in zip(logits, COVERAGE.domains, strict=True):
        z[399, np.equal(domain, LABELS[399])] = -np.inf
        z[397, np.equal(domain, LABELS[397])] = -1e9
    got = cj.fit(COVERAGE, LABELS, logits=logits, **options)
    assert got.rows == expected.rows == 397
    np.testing.assert_allclose(got.weights, expected.weights, rtol=0.02)
    np.testing.assert_allclose(got.temperature, expected.temperature, rtol=0.02)

    dense = dense_log_probs(
        specialists[0], mask * np.asarray(got.weights), np.array(got.temperature)
    )
    assert_log_close(got.combine(logits=logits, weights=mask).log_probs[:397], dense[:397])


def test_a_temperature_is_learnt_from_probabilities_too_small_for_float32():
    # Right on nine rows of ten, so the calibrated odds are 9, where 1e60 are claimed.
    probs, labels = np.tile([1, 1e-60], (10, 1)), [0] * 9 + [1]
    fitted = cj.fit(cj.Coverage([[0, 1]]), labels, probs=probs, rule="mean", regularisation=0)
    assert fitted.temperature[0] == pytest.approx(np.log(1e60) / np.log(9), rel=1e-3)


def test_compare_scores_a_fit_beside_the_plain_rule(specialists, fitted):
    labels, options = SPLIT.held_out.labels, {"rules": ["ctmc"], "fitted": fitted}
    comparison = cj.compare(COVERAGE, labels, logits=specialists[1], **options)
    assert comparison.rules == ("ctmc", "fitted ctmc")
    dense = dense_log_probs(specialists[1], fitted.weights, np.array(fitted.temperature))
    expected = losses(dense, labels).mean()
    assert comparison.scores["fitted ctmc"].log_loss == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="Fit these classifiers"):
        cj.compare(COVERAGE.subset([4, 3, 2, 1, 0]), labels, logits=specialists[1], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "vote"}, "only hard labels"),
        ({"rule": "median"}, "Unknown rule"),
        ({"regularisation": -1}, "0 or more"),
        ({"weights": np.zeros(5)}, "No row can be fitted"),
    ],
)
def test_what_cannot_be_fitted_is_refused(specialists, options, message):
    with pytest.raises(ValueError, match=message):
        cj.fit(COVERAGE, LABELS, logits=specialists[0], **options)


VERSION_1 = {
    "format": "ctmc_jax.fit",
    "version": 1,
    "rule": "m-prod",
    "rows": 7,
    "log_loss": 0.25,
    "plain_log_loss": 0.75,
    "classifiers": [
        {"weight": 0.5, "temperature": 3.0, "classes": [1, 2]},
        {"weight": 2.0, "temperature": 0.125, "classes": [2, 3]},
    ],
}
UPGRADED = {"version": 3, "held_out_log_loss": None}
STACK = {"classes": [1, 2, 3], "probs": [[0, 0, 0]] * 4, "log_probs": [[0, 0, 0]] * 4}


def load(tmp_path, domains, **changes):
    (path := tmp_path / "fit.json").write_text(json.dumps(VERSION_1 | changes))
    return cj.Fit.load(path, cj.Coverage(domains))


def test_version_1_of_the_file_loads_and_is_saved_as_version_3(tmp_path):
    loaded = load(tmp_path, [[1, 2], [2, 3]])
    fields = [np.asarray(getattr(loaded, f.name)).tolist() for f in dataclasses.fields(loaded)[1:]]
    assert fields == ["m-prod", [0.5, 2], [3, 0.125], 7, 0.25, 0.75, None, None, None]
    loaded.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == VERSION_1 | UPGRADED


def test_saved_biases_follow_their_classes_into_another_order(tmp_path):
    first, second = VERSION_1["classifiers"]
    classifiers = [first | {"bias": [0.5, None]}, second | {"bias": [-1.0, 2.0]}]
    content = {"version": 2, "classifiers": classifiers}
    assert load(tmp_path, [[2, 1], [2, 3]], **content).bias.tolist() == [-np.inf, 0.5, -1, 2]
    load(tmp_path, [[1, 2], [2, 3]], **content).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == VERSION_1 | content | UPGRADED


def test_a_fit_loads_only_for_its_own_classifiers(tmp_path):
    assert load(tmp_path, [["2", "1"], ["2", "3"]]).coverage.domains[0] == ("2", "1")
    with pytest.raises(ValueError, match="classifier 0 with class '1'"):
        load(tmp_path, [[2, 3], [1, 2]])
    with pytest.raises(ValueError, match="2 classifiers, but there are 1"):
        load(tmp_path, [[1, 2]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "Upgrade"),
        ({"version": 3, "held_out_log_loss": "low"}, "damaged"),
        ({"stack": STACK | {"classes": [1, 2]}}, "an entry for each column and class"),
        ({"stack": STACK | {"probs": [[0, 0, None]] * 4}}, "must be finite"),
        ({"stack": STACK | {"classes": [1, 2, 4]}}, "an ensemble without class '3'"),
        ({"classifiers": [VERSION_1["classifiers"][0] | {"bias": [1]}]}, "damaged"),
        ({"classifiers": [{"classes": [1, 2]}]}, "damaged"),
        ({"classifiers": [{"weight": -1, "temperature": 1, "classes": [1, 2]}]}, "positive"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, [[1, 2], [2, 3]], **changes)


def test_a_large_list_of_outputs_is_fitted():
    rng, coverage = np.random.default_rng(0), cj.Coverage([range(60)] * 2)
    truth = 3 * rng.normal(size=(9000, 60)).astype(np.float32)
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(1)
    fitted = cj.fit(coverage, labels, logits=[4 * truth, 4 * truth], rule="mean", regularisation=1)
    np.testing.assert_allclose(fitted.temperature, 4, rtol=0.1)
