"""`check()` names the cause, the row and the classifier."""

import re
import weakref

import jax
import numpy as np
import pytest

import ctmc_jax as cj

COVERAGE = cj.Coverage([["a", "b"], ["b", "c"], ["c", "d"]])
NAN, INF = np.nan, np.inf
HEALTHY = {
    "logits": [0.0] * 6,
    "probs": [0.5] * 6,
    "choices": [1, 1, 1],
    "weights": [1.0] * 3,
    "log_weights": [0.0] * 3,
    "temperature": [1.0] * 3,
    "initial": [1.0] * 4,
    "covered": [True] * 6,
    "bias": [0.0] * 6,
}


def complaint(rule="ctmc", **second_row):
    """What `check` says about a healthy row and this one."""
    if not {"probs", "choices"} & second_row.keys():
        second_row.setdefault("logits", HEALTHY["logits"])
    given = {name: np.array([HEALTHY[name], row]) for name, row in second_row.items()}
    with pytest.raises(ValueError, match="in 1 of 2 rows, first 1: in row 1, ") as error:
        cj.combine(COVERAGE, rule=rule, **given).check()
    return str(error.value)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"logits": [0, 0, 0, NAN, 0, 0]}, "classifier 1 gives class 'c' the logit NaN"),
        ({"logits": [0, 0, 0, 0, -INF, -INF]}, "classifier 2 rules out every class"),
        (
            {
                "logits": [NAN, 0, 0, NAN, INF, 0],
                "weights": [0, 1, 1],
                "covered": np.arange(6) != 3,
            },
            "classifier 2 gives class 'c' the logit inf",
        ),
        ({"probs": [1.5, -0.5, 1, 0, 1, 0]}, "classifier 0 gives class 'b' the probability -0.5"),
        ({"probs": [1, 0, 0.5, 0.4, 1, 0]}, "classifier 1 has probabilities that sum to 0.9"),
        ({"choices": [1, 1, 2]}, "classifier 2 picks column 2, but has columns 0 to 1"),
        ({"choices": [1, 1, 1], "covered": np.arange(6) != 1}, "classifier 0 picks class 'b'"),
        ({"weights": [1, -2, 1]}, "classifier 1 has the weight -2"),
        ({"log_weights": [1e4, 0, NAN]}, "classifier 2 has the weight NaN"),
        ({"weights": [0, 0, 0]}, "no classifier is active"),
        ({"temperature": [1, 1, 0]}, "classifier 2 has the temperature 0"),
        ({"bias": [0, 0, INF, 0, 0, 0]}, "classifier 1 has the bias inf for class 'b'"),
        ({"initial": [1, -1, 1, 1]}, "initial is -1 for class 'b'"),
        ({"initial": [1, 0, 0, 0], "weights": [0, 1, 1]}, "initial has no mass"),
    ],
)
def test_an_invalid_row_has_its_one_cause_named(row, cause):
    assert re.fullmatch(f"INVALID_INPUT .* row 1, {re.escape(cause)}[^\n]*", complaint(**row))


@pytest.mark.parametrize(
    ("rule", "row", "cause"),
    [
        ("ctmc", {"weights": [1, 0, 1]}, "['a', 'b'] and ['c', 'd']."),
        ("ctmc", {"covered": np.arange(6) != 2}, "['a', 'b'] and ['c', 'd']."),
        ("ctmc", {"logits": [0, -INF, 0, 0, -INF, 0]}, "['a'] and ['d']."),
        ("trace", {"logits": [0, 0, 0, 1, 0, 1]}, "['a'] and ['d']."),
        ("least-squares", {"logits": [0, -INF, 0, 0, 0, 0]}, "['a'] and ['c', 'd']."),
    ],
)
def test_the_groups_that_nothing_connects_are_named(rule, row, cause):
    assert complaint(rule, **row).endswith(f"nothing connects the groups of classes {cause}")


def test_a_product_says_that_every_class_is_ruled_out():
    with pytest.raises(ValueError, match=r"^NOT_UNIQUE: every class is ruled out"):
        cj.combine(cj.Coverage([[0, 1]] * 2), choices=[0, 1], rule="prod").check()


def test_a_result_from_jit_lists_the_possible_causes():
    result = jax.jit(lambda z: cj.combine(COVERAGE, logits=z))(np.full(6, NAN))
    with pytest.raises(ValueError, match=r"NaN, \+inf, .* outside jit"):
        result.check()


def test_a_message_outlasts_later_calls_and_the_inputs_and_keeps_no_batch_alive():
    batch = np.zeros((2, 6), np.float32)
    batch[1, 3] = NAN
    result, alive = cj.combine(COVERAGE, logits=batch), weakref.ref(batch)
    batch[1] = INF
    later = [cj.combine(COVERAGE, logits=batch.copy()) for _ in range(40)]
    del batch
    # JAX lets go of a NumPy argument at its next call.
    jax.block_until_ready(jax.numpy.negative(later[0].probs))
    assert alive() is None
    with pytest.raises(ValueError, match="classifier 1 gives class 'c' the logit NaN"):
        result.check()
