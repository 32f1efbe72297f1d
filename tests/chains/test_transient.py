"""Distributions at a time, against closed forms and SciPy's matrix exponential."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import precise
import pytest
import reference
from scipy.linalg import expm
from scipy.special import gammaln
from scipy.stats import poisson

import ctmc_jax as cj
from ctmc_jax._linalg import executor


@pytest.fixture(params=["auto", pytest.param("xla", marks=pytest.mark.slow)])
def transient(request):
    return functools.partial(cj.transient, backend=request.param)


def exponential(rates, times):
    rates = rates * (1 - np.eye(rates.shape[-1]))
    generator = rates - np.eye(rates.shape[-1]) * rates.sum(-1, keepdims=True)
    return expm(generator * np.asarray(times)[..., None, None])


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_every_chain_at_every_time_from_every_start(backend):
    rates = np.random.default_rng(0).exponential(size=(2, 5, 5)).astype(np.float32)
    times = np.array([0, 1e-3, 1, 1e6, -1])[:, None]
    result = cj.transient(rates, times=times, backend=backend)
    assert result.status.tolist() == [[cj.Status.OK] * 2] * 4 + [[cj.Status.INVALID_INPUT] * 2]
    np.testing.assert_allclose(result.probs[:4], exponential(rates, times[:4]), rtol=1e-5)


def test_as_many_times_as_states_give_a_matrix_each(transient):
    rates, times = np.array([[0, 1.0], [3, 0]]), [0.5, 2]
    got = transient(rates, times=times).check().probs
    np.testing.assert_allclose(got, exponential(rates, times), rtol=1e-5)


def test_the_far_tail_of_a_poisson_process(transient):
    counts, times = np.arange(29), np.array([1e-6, 0.5, 20, 300])
    edges = cj.EdgeList(counts, counts + 1, np.ones(29))
    result = transient(edges, initial=np.eye(30)[0], times=times).check()
    reference.assert_log_close(result.log_probs[:, :-1], poisson.logpmf(counts, times[:, None]))


def test_a_stiff_chain_keeps_its_slow_rate(transient):
    rates = np.array([[0, 1e9, 0], [1e9, 0, 2e-9], [0, 0, 0]], np.float32)
    result = transient(rates, initial=[1, 0, 0], times=[1, 1e9, 1e30])
    assert result.status.tolist() == [0, 0, cj.Status.NOT_CONVERGED]
    np.testing.assert_allclose(result.probs[:2, 2], -np.expm1([-1e-9, -1]), rtol=1e-5)


def test_float64_values_and_gradients_by_rates_and_time_down_to_zero(transient):
    rng = np.random.default_rng(0)
    rates, direction = rng.exponential(size=(2, 3, 3, 3))
    rates[:, 0, 1], times = 0, np.array([0, 0.3, 5])

    def total(rates, times):
        return transient(rates, initial=[1, 0, 0], times=times).probs[:, 1].sum()

    def expected(step):
        return exponential(rates + step * direction, times + step)[:, 0, 1].sum()

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(total, (0, 1)))
        value, (by_rates, by_times) = jax.device_get(both(rates, times))
    assert value == pytest.approx(expected(0), rel=1e-12)
    slope = (by_rates * direction).sum() + by_times.sum()
    assert slope == pytest.approx(reference.slope(expected, 0, 1), rel=1e-7)


def test_a_small_chain_has_two_derivatives_where_its_probabilities_underflow(transient):
    times = np.float32([0.5, 2000, 1e35])

    def log_survival(rates, time):
        """Of the first state, which is left at the sum of two rates."""
        matrix = jnp.zeros((3, 3)).at[0, 1:].set(rates**2 + rates)
        return transient(matrix, initial=[1, 0, 0], times=time).log_probs[0]

    def both(time):
        return jax.jvp(lambda x: jax.grad(log_survival)(x, time), [rates], [jnp.ones(2)])

    rates = jnp.array([1.0, 0.0])
    slopes, curvatures = jax.jit(jax.vmap(both))(times)
    np.testing.assert_allclose(slopes[:2], -times[:2, None] * [3, 1], rtol=1e-4)
    np.testing.assert_allclose(curvatures[:2], -2 * times[:2, None] * [1, 1], rtol=1e-4)
    assert np.isnan(slopes[2, 0])  # This row is NOT_CONVERGED.


def test_a_small_chain_keeps_probabilities_that_no_float_holds(transient):
    counts, times = np.arange(5), np.array([1e-30, 1, 2000])
    edges = cj.EdgeList(counts, counts + 1, np.full(5, 1.0))
    slow = transient(
        log_rates=edges.with_values(np.full(5, -200.0)), initial=np.eye(6)[0], times=times
    )
    expected = counts * (np.log(times[:, None]) - 200) - gammaln(counts + 1)
    reference.assert_log_close(slow.check().log_probs[:, :-1], expected)
    quick = transient(log_rates=edges.with_values(np.zeros(5)), initial=np.eye(6)[0], times=times)
    reference.assert_log_close(
        quick.check().log_probs[:, :-1], poisson.logpmf(counts, times[:, None])
    )


@pytest.mark.parametrize("size", [1, 20, 45])
def test_a_bad_start_spoils_no_other_at_any_size(transient, size):
    rng = np.random.default_rng(0)
    rates, starts = rng.exponential(size=(size, size)), rng.random((3, size)) * [[1], [0], [9]]
    result = transient(rates, initial=starts, times=0.1)
    assert result.status.tolist() == [0, cj.Status.INVALID_INPUT, 0]
    with np.errstate(invalid="ignore"):
        expected = starts @ exponential(rates, 0.1) / starts.sum(1, keepdims=True)
    np.testing.assert_allclose(result.probs, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("backend", "size"),
    [("auto", 20), ("auto", 45), pytest.param("xla", 20, marks=pytest.mark.slow)],
)
def test_the_gradient_of_a_larger_chain(backend, size):
    rng = np.random.default_rng(0)
    logs, direction = rng.normal(-2, 1, (2, size, size))
    transient = functools.partial(cj.transient, initial=np.eye(size)[0], backend=backend)
    gradient = jax.grad(lambda x: transient(log_rates=x, times=0.3).log_probs[1])
    slope = reference.slope(lambda x: np.log(exponential(np.exp(x), 0.3)[0, 1]), logs, direction)
    assert (gradient(np.float32(logs)) * direction).sum() == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize(
    ("backend", "form", "modes"),
    [
        *itertools.product(["auto"], ["rates", "log_rates"], ["r", "fr", "rrf"]),
        pytest.param("xla", "rates", "ff", marks=pytest.mark.slow),
        pytest.param("xla", "log_rates", "rrf", marks=pytest.mark.slow),
    ],
)
def test_three_orders_of_derivative_forward_and_in_reverse(backend, form, modes):
    """The chains are mild, stiff, and so slow that a probability underflows in float64."""
    rng = np.random.default_rng(0)
    sources, targets = np.array([[0, 1, 1, 2], [1, 0, 2, 0]])
    logs = np.array([[0, 1, -1, 0.5], [25, 26, -1, 0], [-400, 0, -400, 0]])
    point = {"values": logs, "initial": np.eye(3)[[0, 0, 0]], "times": np.ones(3)}
    point["initial"][0] += 0.5
    if form == "rates":
        point["values"] = np.exp(logs.clip(-60))
    point = jax.tree.map(np.float32, point)
    units = point | ({"values": np.ones_like(logs)} if form == "log_rates" else {})
    directions = [
        {name: np.float32(x * rng.normal(size=x.shape)) for name, x in units.items()} for _ in modes
    ]

    def ours(x):
        edges = {form: cj.EdgeList(sources, targets, x["values"])}
        result = cj.transient(**edges, initial=x["initial"], times=x["times"], backend=backend)
        return result.probs[:, 0] + result.log_probs[:, 2]

    def definition(x):
        found = []
        for values, start, time in zip(x["values"], x["initial"], x["times"], strict=True):
            rates = np.zeros((3, 3), object)
            rates[sources, targets] = values if form == "rates" else precise.exp(values)
            with mpmath.workdps(220):
                # e^A − I, doubled from a step so short that three terms are exact.
                step = -precise.negated_generator(rates) * time / 2**80
                change = step + step @ step / 2 + step @ step @ step / 6
                for _ in range(80):
                    change = 2 * change + change @ change
            probs = (start + start @ change) / start.sum()
            found.append(probs[0] + mpmath.log(probs[2]))
        return np.array(found)

    def forward(function, along):
        return lambda x: jax.jvp(function, [x], [along])[1]

    def reverse(function, along):
        def by_row(x):
            gradient = jax.grad(lambda x: function(x).sum())(x)
            return sum((gradient[k] * along[k]).reshape(3, -1).sum(1) for k in along)

        return by_row

    function = ours
    for mode, along in zip(modes, directions, strict=True):
        function = (forward if mode == "f" else reverse)(function, along)
    expected = precise.derivative(definition, point, *directions)
    np.testing.assert_allclose(jax.jit(function)(point), expected, rtol=1e-4, atol=1e-5)


@jax.default_device("cpu")
def test_a_line_is_solved_sparse_unless_a_matrix_is_cheap():
    assert executor.transient_is_dense(50, edges=98, times=10_000, starts=1)
    assert executor.transient_is_dense(200, edges=398, times=1, starts=1)
    assert not executor.transient_is_dense(300, edges=598, times=21, starts=1)
    assert executor.transient_is_dense(300, edges=80_000, times=1, starts=300)


@pytest.mark.kernel
def test_a_chain_that_stays_sparse_has_a_second_derivative():
    counts, times = np.arange(99), np.linspace(1, 3, 21, dtype=np.float32)

    def mean(rate):
        edges = cj.EdgeList(counts, counts + 1, jnp.full(99, rate**2))
        return cj.transient(edges, initial=np.eye(100)[0], times=times).probs @ jnp.arange(100.0)

    np.testing.assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(mean)))(1.5), 2 * times, rtol=1e-4)
