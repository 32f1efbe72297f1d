"""Cases with known answers: from the paper, and from where other solvers go wrong."""

import jax.numpy as jnp
import numpy as np
import pytest

import ctmc_jax as cj

PAIRS = cj.Coverage([[0, 1], [1, 2]])


def chain(size, text):
    """Rates from words like `0>1:2.5`."""
    rates = np.zeros((size, size))
    for word in text.split():
        source, target, rate = word.replace(">", ":").split(":")
        rates[int(source), int(target)] = float(rate)
    return rates


def assert_answer(result, probs, status=cj.Status.OK):
    np.testing.assert_allclose(result.probs, probs, atol=1e-6)
    assert (np.asarray(result.status) == status).all()


@pytest.mark.parametrize("first", [[0.7, 0.1, 0.2], [0.693, 0.099, 0.198]], ids=["exact", "short"])
def test_the_papers_consistent_classifiers(first):
    result = cj.combine(cj.Coverage([[0, 1, 2], [1, 2, 3]]), probs=[first, [0.2, 0.4, 0.4]])
    assert_answer(result, np.array([7, 1, 2, 2]) / 12)


def test_the_papers_hard_labels_lead_where_a_vote_does_not():
    coverage = cj.Coverage([[0, 2], [1, 2], [2, 3]])
    assert_answer(cj.combine(coverage, choices=[1, 1, 1]), [0, 0, 0, 1])
    assert cj.combine(coverage, choices=np.array([1, 1, 1]), rule="vote").prediction == 2


def test_classifiers_that_disagree():
    coverage = cj.Coverage([[0, 1, 2], [1, 2, 3], [0, 3]])
    probs = [[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.25, 0.75]]
    assert_answer(cj.combine(coverage, probs=probs), [0.2750533, 0.1716418, 0.2142857, 0.3390192])


@pytest.mark.parametrize(
    ("text", "probs", "status"),
    [
        ("0>1:1 1>0:1 2>3:1 3>2:1 1>2:1e-9 2>1:2e-9", [1 / 3, 1 / 3, 1 / 6, 1 / 6], "OK"),
        ("0>1:1 1>0:1 2>3:1 3>2:1", [0.25] * 4, "NOT_UNIQUE"),
        ("0>1:1 1>2:2 2>0:4 3>0:1", [4 / 7, 2 / 7, 1 / 7, 0], "OK"),
        ("0>1:3e38 1>2:3e38 2>3:3e38 3>0:3e38 0>0:nan", [0.25] * 4, "OK"),
        ("0>1:1e-60 1>2:2e-60 2>3:2e-60 3>0:1e60", [0.5, 0.25, 0.25, 0], "OK"),
        ("", [0.25] * 4, "NOT_UNIQUE"),
    ],
    ids=["nearly separate", "separate", "periodic", "vast", "float64 range", "still"],
)
@pytest.mark.unrolled
def test_awkward_chains(text, probs, status):
    assert_answer(cj.stationary(chain(4, text)), probs, cj.Status[status])


@pytest.mark.kernel_only
def test_two_absorbing_states_share_the_start():
    result = cj.stationary(chain(3, "0>1:1 0>2:3"), initial=[1, 0, 0])
    assert_answer(result, [0, 0.25, 0.75], cj.Status.NOT_UNIQUE)


def test_a_generator_a_table_and_a_stochastic_matrix_agree_but_a_transpose_is_caught():
    rates = chain(4, "0>1:1 1>2:2 2>3:4 3>0:4")
    generator = rates - np.diag(rates.sum(1))
    for form in (rates, generator, np.eye(4) + generator / 5):
        assert_answer(cj.stationary(form), [0.5, 0.25, 0.125, 0.125])
    # The chain is irreducible without its negative rate, which is too small to spoil any sum.
    negative = [rates + chain(4, f"0>2:{rate}") for rate in (-1e-3, -1e-60)]
    for bad in (generator.T, -rates, *negative, rates + np.inf, rates * np.nan):
        assert_answer(cj.stationary(bad), [np.nan] * 4, cj.Status.INVALID_INPUT)


@pytest.mark.kernel_only
def test_probabilities_that_round_off_are_accepted():
    assert_answer(cj.combine(cj.Coverage([range(10)]), probs=np.full(10, 0.1, "f")), [0.1] * 10)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_numpy_probabilities_keep_their_range_without_x64(dtype):
    probs = np.array([[1, np.exp(-88)], [np.exp(-87), 1]], dtype)
    assert_answer(cj.combine(PAIRS, probs=list(probs)), [0.731059, 0, 0.268941])


def test_a_weighted_vote_that_is_tied_goes_to_the_smaller_class():
    weights, choices = [3, 2, 3, 1, 2, 3], np.array([[1, 0, 1, 1, 0, 0], [0, 1, 0, 0, 1, 1]])
    result = cj.combine(cj.Coverage([[0, 1]] * 6), choices=choices, weights=weights, rule="vote")
    assert result.prediction.tolist() == [0, 0]


def test_half_precision_in_shuffled_columns_is_solved_in_float32():
    probs = [jnp.array([0.25, 0.75], jnp.bfloat16), np.array([[0.75, 0.25]], np.float16)]
    result = cj.combine(cj.Coverage([[0, 1], [2, 1]]), probs=probs)
    assert result.probs.dtype == np.float32
    assert_answer(result, np.array([[1, 3, 9]]) / 13)


@pytest.mark.parametrize("rows", [0, 1, 1_000_003])
@pytest.mark.long_program
def test_every_row_of_any_batch_is_the_chain_alone(rows):
    result = cj.stationary(np.broadcast_to(chain(3, "0>1:1 1>2:2 2>0:4").astype("f"), (rows, 3, 3)))
    assert_answer(result, np.broadcast_to(np.array([4, 2, 1]) / 7, (rows, 3)))
    assert (np.asarray(result.probs) == np.asarray(result.probs[:1])).all()
