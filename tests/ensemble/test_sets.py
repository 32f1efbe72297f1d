"""Columns that stand for a set of classes, or for the rest."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from flax import nnx
from scipy.special import log_softmax, logsumexp, softmax

import ctmc_jax as cj
from ctmc_jax import REST, Status, nn

ROWS = 8
PETS = cj.Coverage([["cat", {"pug", "collie"}], ["pug", "collie"]], ["cat", "pug", "collie"])
RESTS = cj.Coverage([[0, 1, REST], [2, 3, REST], [4, REST]])
TAGS = cj.Coverage([["PER", "LOC", REST], ["ORG", "LOC", REST]], ["PER", "LOC", "ORG", "O"])
TREE = cj.Coverage([[{0, 1, 2, 3}, {4, 5}], [{0, 1}, {2, 3}], [0, 1], [3, 2], [4, 5]])
NAMED = {
    "a tree": TREE,
    "rests": RESTS,
    "a rest beside plain classifiers": cj.Coverage([[0, 1, REST], [1, 2], [2, 3]]),
    "a set of overlapping specialists": cj.Coverage(
        [[0, {1, 2, 3, 4}], [{1, 2, 3}, 4], [1, 2], [2, 3]]
    ),
}


def members(coverage, k):
    """A mask of the classes in each column, from the domain alone."""
    sets = [set(x) if isinstance(x, frozenset) else {x} for x in coverage.domains[k]]
    rest = set(coverage.classes).difference(*sets)
    return np.array(
        [[x in (rest if REST in own else own) for x in coverage.classes] for own in sets]
    )


def agreeing(coverage, log_probs):
    masks = [members(coverage, k) for k in range(coverage.num_classifiers)]
    return [logsumexp(np.where(mask, log_probs[:, None], -np.inf), -1) for mask in masks]


def truth(coverage, scale=1):
    rng = np.random.default_rng(0)
    return log_softmax(scale * rng.normal(size=(ROWS, coverage.num_classes)), -1)


def noise(coverage):
    return np.random.default_rng(1).normal(size=(ROWS, reference.width(coverage))).astype("f4")


def test_a_specialist_splits_a_coarse_class():
    result = cj.combine(PETS, probs=[[0.4, 0.6], [0.25, 0.75]]).check()
    np.testing.assert_allclose(result.probs, [0.4, 0.15, 0.45], rtol=1e-5)
    np.testing.assert_allclose(result.relevance, [1, 0.6], rtol=1e-5)
    assert result.prediction == 2


@pytest.mark.parametrize("name", NAMED)
def test_classifiers_that_agree_give_back_even_tiny_probabilities(name):
    for scale in 1, 30:
        expected = truth(NAMED[name], scale)
        result = cj.combine(NAMED[name], logits=agreeing(NAMED[name], expected)).check()
        reference.assert_log_close(result.log_probs, expected)


@pytest.mark.parametrize(
    "coverage",
    [TAGS, cj.Coverage([[{0, 1}, {2, 3}], [{0, 2}, {1, 3}], [{0, 3}, {1, 2}]])],
    ids=["tags", "crossed halves"],
)
def test_classes_that_no_classifier_names_are_found_by_subtraction(coverage):
    for scale in 1, 10:
        expected = truth(coverage, scale)
        result = cj.combine(coverage, logits=agreeing(coverage, expected)).check()
        np.testing.assert_allclose(result.probs, np.exp(expected), atol=1e-3)


def test_taggers_that_both_claim_a_token_leave_a_little_to_the_other_class():
    result = cj.combine(TAGS, logits=np.log([[[0.9, 0.05, 0.05]] * ROWS] * 2).tolist()).check()
    assert 0 < result.probs[0, 3] < 1e-3
    np.testing.assert_allclose(result.probs[:, 0], result.probs[:, 2], rtol=1e-4)


def test_a_tree_gives_the_chain_rule_and_its_derivatives():
    def by_hand(z):
        top, middle, a, b, c = (jax.nn.log_softmax(x) for x in jnp.split(z, 5))
        return jnp.hstack([top[0] + middle[0] + a, top[0] + middle[1] + b[::-1], top[1] + c])

    def ours(z):
        return cj.combine(TREE, logits=z).log_probs

    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(lambda z, f=f: f(z) @ jnp.arange(6.0))))(noise(TREE))
        for f in (ours, by_hand)
    )
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_derivative_of_an_unnamed_class_is_that_of_one_less_the_others():
    logits = np.log([0.3, 0.1, 0.6, 0.2, 0.1, 0.7], dtype="f4")

    def other(z):
        return cj.combine(TAGS, logits=z).probs[3]

    def moved(t):  # The classifiers go on agreeing, as PER takes probability from O.
        return other(logits + jnp.log1p(t * jnp.array([1 / 0.3, 0, -1 / 0.6, 0, 0, 0])))

    assert jax.jit(jax.grad(moved))(0.0) == pytest.approx(-1, abs=1e-4)


def test_what_nothing_splits_is_shared_by_initial():
    alone = PETS.subset([0])
    result = cj.combine(alone, probs=[[0.4, 0.6]], initial=[4, 1, 2])
    np.testing.assert_allclose(result.probs, [0.4, 0.2, 0.4], rtol=1e-5)
    with pytest.raises(
        ValueError, match=r"NOT_UNIQUE.*tells the classes \['pug', 'collie'\] apart"
    ):
        result.check()


def test_each_row_gets_the_answer_of_the_classifiers_that_are_on():
    expected = truth(RESTS)
    logits, weights = agreeing(RESTS, expected), np.ones((ROWS, 3))
    weights[1], weights[2], weights[3], weights[4] = [1, 3, 0], [1, 0, 0], [1, 0, 2], [0, 0, 0]
    logits[2][1] = logits[0][5] = np.nan
    result, expected = cj.combine(RESTS, logits=logits, weights=weights), np.exp(expected)
    expected[2, 2:], expected[3, 2:4] = expected[2, 2:].mean(), expected[3, 2:4].mean()
    expected[4:6] = np.nan
    np.testing.assert_allclose(result.probs, expected, rtol=1e-4)
    assert result.status.tolist() == [0, 0, 1, 1, 3, 3, 0, 0]
    with pytest.raises(ValueError, match="in row 4, no classifier is active"):
        result.check()


def test_a_mask_a_temperature_and_a_bias_act_on_whole_columns():
    expected, bias = truth(RESTS), noise(RESTS)
    covered = np.ones((ROWS, 8), bool)
    covered[0, 0] = covered[1, 2] = covered[2, 6:] = False
    logits = np.where(covered, 2 * (np.hstack(agreeing(RESTS, expected)) - bias), np.nan)
    result = cj.combine(RESTS, logits=logits, covered=covered, temperature=2.0, bias=bias)
    np.testing.assert_allclose(result.check().probs, np.exp(expected), rtol=1e-4)


@pytest.mark.parametrize("mask", [-np.inf, -1e4, -1e9])
def test_zeros_matter_only_where_they_leave_a_set_unsplit(mask):
    logits = np.zeros((ROWS, 8))
    logits[:2, [5, 6]] = mask  # Class 2 is ruled out, and was the only link between 1 and 3.
    logits[1, 2] = mask
    result = cj.combine(NAMED["a set of overlapping specialists"], logits=np.split(logits, 4, 1))
    assert result.status[0] == Status.NOT_UNIQUE
    assert not result.status[1:].any()
    np.testing.assert_allclose(result.probs[0], [0.5, 0.125, 0, 0.125, 0.25], atol=1e-4)
    np.testing.assert_allclose(result.probs[1], [0.5, 0, 0, 0, 0.5], atol=1e-6)


@pytest.mark.parametrize("mask", [-np.inf, -1e4, -1e9])
def test_a_masked_class_does_not_decide_a_share_that_other_columns_give(mask):
    coverage, expected = NAMED["a rest beside plain classifiers"], np.zeros((ROWS, 4))
    expected[:] = 0.1, 0, 0.3, 0.6
    with np.errstate(divide="ignore"):
        logits = [np.maximum(x, mask) for x in agreeing(coverage, np.log(expected))]
    result = cj.combine(coverage, logits=logits).check()
    np.testing.assert_allclose(result.probs, expected, atol=1e-5)


@pytest.mark.parametrize("mask", [-np.inf, -1e4, -1e9])
def test_a_branch_that_is_ruled_out_leaves_the_others_their_tiny_probabilities(mask):
    coverage = cj.Coverage([[{0, 1, 2}, {3, 4, 5}], [0, {1, 2}], [1, 2], [3, 4], [4, 5]])
    logits = [[mask, 0], [0, 0], [0, 0], [0, -30], [0, -30]]
    result = cj.combine(coverage, logits=logits).check()
    np.testing.assert_allclose(result.log_probs[3:], [0, -30, -60], atol=1e-4)


def test_the_explanation_and_the_generator_are_those_of_the_answer():
    coverage = cj.Coverage([[0, 1, REST], [0, 1, 2], [{0, 1}, 2, 3]])
    given = {"logits": noise(coverage), "weights": [1, 2, 3]}
    both = jax.jit(lambda given: (cj.explain(coverage, **given), cj.generator(coverage, **given)))
    explanation, generator = both(given)
    probs = explanation.result.check().probs
    np.testing.assert_allclose(explanation.contributions.sum(1), probs, rtol=1e-5)
    flows = np.einsum("ri,rij->rj", probs, generator)
    np.testing.assert_allclose(flows, 0, atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "scores"), [("mean", [0.4, 0.15 + 0.25, 0.45 + 0.75]), ("vote", [0, 0, 2])]
)
def test_another_rule_sees_the_shares(rule, scores):
    result = cj.combine(PETS, probs=[[0.4, 0.6], [0.25, 0.75]], rule=rule).check()
    np.testing.assert_allclose(result.probs, np.array(scores) / 2, rtol=1e-5)


def test_a_class_is_encoded_as_its_set_or_its_rest():
    assert TAGS.encode(["O", "LOC", "ORG", "PER", None], 0).tolist() == [2, 1, 2, 0, -1]
    assert PETS.encode(["collie", "cat"], 0).tolist() == [1, 0]
    assert PETS.decode([1, 0], 0) == [{"pug", "collie"}, "cat"]


def test_reliability_counts_a_set_as_one_class():
    choices = [[0, 1, 0, 1], [0, 0, 0, 0]]
    found = cj.reliability(PETS, ["cat", "pug", "pug", "collie"], choices=choices, average="micro")
    np.testing.assert_allclose(found, [3 / 4, 2 / 3], rtol=1e-6)


def test_a_fit_cools_a_coarse_classifier_and_is_saved_with_its_sets(tmp_path):
    rng = np.random.default_rng(0)
    log_probs = log_softmax(rng.normal(size=(1000, 3)), -1)
    labels = (log_probs + rng.gumbel(size=(1000, 3))).argmax(1)
    coarse, fine = agreeing(PETS, log_probs)
    fitted = cj.fit(PETS, labels, logits=[4 * coarse, fine], stack=True, regularisation=30)
    assert fitted.temperature[0] > 2.5 > 1.3 > fitted.temperature[1]
    assert fitted.stack.shape == (2, 4, 3)
    fitted.save(tmp_path / "fit.json")
    turned = cj.Coverage([[{"collie", "pug"}, "cat"], ["pug", "collie"]], PETS.classes)
    loaded = cj.Fit.load(tmp_path / "fit.json", turned)
    np.testing.assert_array_equal(loaded.stack, fitted.stack[:, [1, 0, 2, 3]])
    merged = fitted.combine(logits=[4 * coarse, fine])
    assert np.abs(merged.probs - np.exp(log_probs)).mean() < 0.05
    with pytest.raises(ValueError, match="fitted for a classifier 0"):
        cj.Fit.load(tmp_path / "fit.json", cj.Coverage([["cat", "pug"], ["pug", "collie"]]))


def test_a_module_merges_a_coarse_head_and_a_fine_one():
    heads = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2)]
    coarse, fine = (softmax(head(jnp.ones(2))) for head in heads)
    probs = nn.Ensemble(heads, PETS)(jnp.ones(2)).probs
    np.testing.assert_allclose(probs, [coarse[0], *coarse[1] * fine], rtol=1e-5)


def test_the_picture_is_paler_where_a_class_is_in_a_set():
    shades = cj.plot_coverage(PETS).axes[0].images[0].get_array()
    assert 0 == shades[1, 0] < shades[0, 1] == shades[0, 2] < shades[0, 0] == shades[1, 1]


def test_a_frame_may_give_a_set_any_other_label():
    coarse, fine = pd.Series({"dog": 0.6, "cat": 0.4}), pd.Series({"collie": 0.75, "pug": 0.25})
    for probs in [coarse, fine], pd.concat([coarse, fine]):
        np.testing.assert_allclose(cj.combine(PETS, probs=probs).probs, [0.4, 0.15, 0.45], 1e-5)
    with pytest.raises(ValueError, match="which set"):
        cj.combine(
            cj.Coverage([[0, {1, 2}, REST]], range(4)), probs=[pd.Series(0.3, ["a", "b", 0])]
        )


def test_a_label_map_may_hold_sets_and_a_coverage_keeps_them():
    mapped = cj.Coverage(
        [{0: "PER", 1: "LOC", 2: REST}, {REST: 2, "ORG": 0, "LOC": 1}], TAGS.classes
    )
    assert mapped == TAGS == copy.deepcopy(TAGS)
    assert TAGS.extend([[{"DATE", "O"}, "PER"]]).classes == (*TAGS.classes, "DATE")


@pytest.mark.parametrize(
    ("domains", "message"),
    [
        ([[0, {0, 1}]], "class 0 more than once"),
        ([[0, REST, REST], [1]], "REST more than once"),
        ([[0, set()]], "empty set"),
        ([[0, 1, REST]], "REST of classifier 0 is empty"),
        ([[0, [1, 2]]], "give a set"),
        ([["cat", "other"], ["owl", "other"]], r"'other'.*cj\.REST.*\{'other'\}"),
        ([["PER", "O"], ["ORG", "O"]], r"cj\.REST"),
    ],
)
def test_a_domain_that_is_unclear_is_refused(domains, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cj.Coverage(domains)


def test_a_catch_all_name_is_one_class_where_that_is_clear():
    assert cj.Coverage([["cat", {"other"}], ["owl", {"other"}]]).num_classes == 3
    assert cj.Coverage([["cat", "other"], ["other", "cat"]]).num_classes == 2
    assert cj.Coverage([["N", "O"], ["O", "P"]]).num_classes == 3
    assert cj.Coverage.one_vs_one(["cat", "owl", "other"]).num_classes == 3


def test_a_coverage_that_falls_apart_is_told_of_sets():
    with pytest.raises(ValueError, match=r"as a set.*cj\.REST") as refusal:
        cj.combine(cj.Coverage([["cat", "dog"], ["pug", "collie"]]), logits=np.zeros(4))
    assert "initial" not in str(refusal.value)
