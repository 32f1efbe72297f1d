"""The baselines of the experiment on sets, and the targets of its networks."""

import dataclasses

import numpy as np
from scipy.special import softmax

import ctmc_jax as cj
from experiments import label_sets
from experiments.data.dataset import Split


def test_even_shares_divide_a_column_among_its_classes():
    coverage = cj.Coverage([[cj.REST, 1], [2, 0]])
    plain, logits = label_sets.even_shares(coverage, list(np.log([[[0.6, 0.4]], [[0.9, 0.1]]])))
    assert plain.domains == ((0, 1, 2), (0, 2))
    np.testing.assert_allclose(np.exp(np.hstack(logits)), [[0.3, 0.4, 0.3, 0.1, 0.9]], rtol=1e-6)


def test_the_chain_rule_multiplies_a_group_by_its_specialist():
    found = label_sets.chain_rule(*np.log([[[4, 6]], [[1, 3]], [[5, 5]]]))
    np.testing.assert_allclose(softmax(found), [[0.1, 0.3, 0.3, 0.3]])


def test_a_network_learns_its_rest_from_the_other_classes():
    split = Split(np.eye(10, dtype=np.float32), np.arange(10, dtype=np.int32))
    config, rng = dataclasses.replace(label_sets.SMOKE, steps=100), np.random.default_rng(0)
    networks = label_sets.trained(config, cj.Coverage([[2, cj.REST]], range(10)), split, rng)
    answers = networks.logits(split)[:, networks.covered].argmax(1)
    assert answers.tolist() == [1, 1, 0, 1, 1, 1, 1, 1, 1, 1]
