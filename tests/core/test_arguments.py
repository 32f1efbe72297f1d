"""What shapes and coverages reveal is refused at once, with a message that names it."""

import jax
import numpy as np
import pytest

import ctmc_jax as cj

COVERAGE = cj.Coverage([["cat", "dog", "fox"], ["fox", "owl"]])
Z = [np.zeros((4, 3)), np.zeros((4, 2))]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "exactly one of logits, probs, choices, but got none"),
        ({"logits": Z, "probs": Z}, TypeError, "got logits and probs"),
        ({"logits": Z[:1]}, ValueError, "lists 1 outputs, but the coverage has 2"),
        (
            {"probs": [Z[0], Z[0]]},
            ValueError,
            r"probs\[1\] has 3 columns, but classifier 1 covers 2",
        ),
        ({"logits": np.zeros((2, 4, 3))}, ValueError, r"needs 5 columns.*list\(logits\)"),
        ({"logits": [Z[0], Z[1][:3]]}, ValueError, r"logits\[1\] has batch axes \(3,\)"),
        ({"logits": [Z[0], Z[1] + 1j]}, TypeError, r"logits\[1\] must hold real numbers"),
        ({"choices": [0.0, 1.0]}, TypeError, "choices must be integers"),
        ({"logits": Z, "weights": [1, 1, 1]}, ValueError, "weights has shape.*2 classifiers"),
        ({"logits": Z, "weights": [1, 1], "log_weights": [0, 0]}, TypeError, "not both"),
        ({"logits": Z, "temperature": np.ones((3, 2))}, ValueError, "temperature has batch axes"),
        ({"logits": Z, "initial": [1, 1]}, ValueError, "initial has shape.*4 classes"),
        ({"logits": Z, "rule": "median"}, ValueError, "Unknown rule 'median'.*m-mean"),
        ({"logits": Z, "backend": "triton"}, ValueError, "Unknown backend 'triton'"),
    ],
)
def test_combine_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        cj.combine(COVERAGE, **arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "exactly one of rates, log_rates"),
        ({"rates": np.ones((2, 3))}, ValueError, r"must be \[..., n, n\]"),
        ({"rates": np.ones((2, 2)), "initial": [1]}, ValueError, "2 states"),
        ({"rates": np.ones((2, 2)), "solver": "qr"}, ValueError, "Unknown solver 'qr'"),
        ({"rates": np.broadcast_to(1.0, (10**5, 10**5))}, ValueError, "past the limit"),
    ],
)
def test_stationary_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        cj.stationary(**arguments)


def test_results_are_pytrees_with_the_broadcast_batch():
    logits = [np.zeros((7, 5, 3)), np.zeros((5, 2))]
    result = jax.eval_shape(
        lambda: cj.combine(COVERAGE, logits=logits, weights=np.ones((2, 1, 1, 2)))
    )
    assert isinstance(result, cj.Combination)
    assert result.probs.shape == result.log_probs.shape == (2, 7, 5, 4)
    assert (
        result.prediction.shape == result.status.shape == result.relevance.shape[:-1] == (2, 7, 5)
    )
