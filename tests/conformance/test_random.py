"""Seeded random coverages and chains with every option, against the dense definition."""

import jax
import numpy as np
import pytest
import reference

import ctmc_jax as cj

ROWS = 21
pytestmark = pytest.mark.long_program
seeds = pytest.mark.parametrize(
    "seed",
    [
        *range(2),
        *(pytest.param(seed, marks=pytest.mark.kernel_only) for seed in range(2, 5)),
        pytest.param(5, marks=[pytest.mark.kernel_only, pytest.mark.slow]),  # the largest
    ],
)


def assert_slopes(ours, theirs, point, rng):
    """Both modes against a central difference, along a direction that keeps each zero."""
    scale = {
        name: x if name in ("rates", "probs", "weights", "initial") else 1
        for name, x in point.items()
    }
    along = {name: rng.normal(size=x.shape) * scale[name] for name, x in point.items()}
    exact = reference.slope(
        lambda t: theirs({name: x + t * along[name] for name, x in point.items()}), 0, 1
    )
    costs = rng.normal(size=exact.shape).astype("f")

    @jax.jit
    def both(point, along):
        return jax.jvp(ours, [point], [along])[1], jax.vjp(ours, point)[1](costs)[0]

    forward, gradient = jax.device_get(both(*jax.tree.map(np.float32, (point, along))))
    backward = sum((gradient[name] * along[name]).reshape(ROWS, -1).sum(1) for name in point)
    np.testing.assert_allclose(forward, exact, atol=2e-4, rtol=1e-4)
    np.testing.assert_allclose(backward, (exact * costs).sum(1), atol=5e-4, rtol=1e-4)


def as_given(**arrays):
    """In float64, but with values that float32 holds."""
    return {name: x.astype("f").astype(float) for name, x in arrays.items()}


@seeds
def test_an_ensemble_with_every_option(seed):
    rng = np.random.default_rng(seed)
    classes, count = int(rng.integers(8, 30)), int(rng.integers(2, 8))
    coverage = reference.scattered(classes, count, int(rng.integers(2, 7)), seed)
    if seed == 5:
        coverage, classes, count = cj.Coverage.ring(210, 140, 3), 210, 3
    widths, columns = [len(domain) for domain in coverage.domains], reference.width(coverage)
    covers = np.array([np.isin(coverage.classes, domain) for domain in coverage.domains])
    point = as_given(
        logits=rng.normal(size=(ROWS, columns)) * np.resize([1, 3, 30, 300], (ROWS, 1)),
        temperature=rng.uniform(0.5, 2, (ROWS, count)),
        bias=rng.normal(size=(ROWS, columns)),
        log_weights=rng.normal(0, 2, (ROWS, count)),
    )

    def theirs(x):
        logits = x["logits"] / np.repeat(x["temperature"], widths, axis=1) + x["bias"]
        logs = reference.log_ctmc(coverage, logits, np.exp(x["log_weights"]))
        return np.hstack([logs, np.exp(logs), np.exp(logs) @ covers.T])

    def ours(x):
        parts = jax.numpy.split(x["logits"], np.cumsum(widths)[:-1], axis=1)
        result = cj.combine(coverage, **x | {"logits": parts})
        return jax.numpy.hstack([result.log_probs, result.probs, result.relevance])

    mild = np.arange(ROWS) % 4 < 3
    reference.assert_log_close(jax.jit(ours)(point)[mild], theirs(point)[mild])
    point["logits"][~mild] = np.round(point["logits"][~mild] / 8)
    assert_slopes(ours, theirs, point, rng)


@seeds
def test_an_ensemble_of_probabilities_with_zeros_that_may_split_it(seed):
    rng = np.random.default_rng(seed)
    coverage = reference.scattered(9, 5, 2, seed)
    classes = np.concatenate(coverage.domains)
    covers = np.array([np.isin(coverage.classes, domain) for domain in coverage.domains])
    probs = rng.uniform(0.2, 1, (ROWS, len(classes)))
    probs *= rng.random(probs.shape) > np.linspace(0, 1, ROWS)[:, None]
    for own in reference.split(coverage, probs):
        own[np.arange(ROWS), rng.integers(own.shape[1], size=ROWS)] = 1
        own /= own.sum(1, keepdims=True)
    point = as_given(
        probs=probs,
        bias=rng.normal(size=probs.shape),
        weights=rng.uniform(0.2, 1, (ROWS, 5)) * (rng.random((ROWS, 5)) < [1, 1, 0.7, 0.7, 0.5]),
        initial=rng.random((ROWS, 9)),
    )

    def theirs(x):
        with np.errstate(divide="ignore"):
            logs = reference.log_generator(coverage, np.log(x["probs"]) + x["bias"], x["weights"])
        starts = x["initial"] * (x["weights"] @ covers > 0)
        return np.array([*map(reference.limit, np.exp(logs), starts)])

    def ours(x):
        return cj.combine(coverage, **x).probs

    np.testing.assert_allclose(jax.jit(ours)(point), theirs(point), atol=1e-5)
    assert_slopes(ours, theirs, point, rng)


@seeds
def test_a_chain_that_may_have_several_closed_classes(seed):
    rng, size = np.random.default_rng(seed), [20, 6, 40, 19, 30, 70][seed]
    ends = rng.integers(size, size=(2, 2 * size))  # with loops and repeats
    ends = np.hstack([ends, [np.arange(size), np.roll(np.arange(size), 1)]])
    if dense := seed % 2:
        ends = np.indices((size, size)).reshape(2, -1)
    kept = (
        rng.random((ROWS, ends.shape[1]))
        < np.geomspace(0.5 * size / ends.shape[1], 2, ROWS)[:, None]
    )
    point = as_given(rates=rng.uniform(0.2, 2, kept.shape) * kept, initial=rng.random((ROWS, size)))

    def theirs(x):
        rates = np.zeros((ROWS, size, size))
        np.add.at(rates, (slice(None), *ends), x["rates"])
        return np.array([*map(reference.limit, rates, x["initial"])])

    def solve(x):
        rates = x["rates"].reshape(-1, size, size) if dense else cj.EdgeList(*ends, x["rates"])
        return cj.stationary(rates, initial=x["initial"])

    solution = jax.jit(solve)(point)
    assert set(solution.status.tolist()) == {cj.Status.OK, cj.Status.NOT_UNIQUE}
    assert (solution.residual < 1e-5).all()
    np.testing.assert_allclose(solution.probs, theirs(point), atol=1e-5)
    assert_slopes(lambda x: solve(x).probs, theirs, point, rng)
