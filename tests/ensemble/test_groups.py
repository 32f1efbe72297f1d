"""Sums, maxima and copies within groups, against a matrix of memberships."""

import jax
import numpy as np
import pytest

from ctmc_jax._linalg.groups import Groups

RNG = np.random.default_rng(0)
GROUPS = {
    "regular": Groups.of_sizes(np.full(4, 3)),
    "shuffled": Groups(RNG.integers(0, 7, 30), 8),
    "uneven": Groups(RNG.permutation(np.r_[np.zeros(300, int), 2:60, 2:9]), 70),
    "stretches": Groups(np.r_[2:12, 8:20, 30:38, 0:9], 40),
    "no items": Groups(np.zeros(0, int), 3),
}


@pytest.mark.parametrize("name", GROUPS)
def test_each_operation_and_its_transpose_is_right_and_has_no_scatter(name):
    groups = GROUPS[name]
    member = groups.ids[:, None] == np.arange(groups.count)
    items, totals = (np.float32(RNG.normal(size=(2, n, 3))) for n in member.shape)

    def operations(items, totals):
        summed, pull_sum = jax.vjp(jax.vmap(groups.sum), items)
        spread, pull_spread = jax.vjp(lambda x: groups.spread(x, -2), totals)
        return summed, *pull_spread(items), spread, *pull_sum(totals), groups.max(items, 1)

    lowered = jax.jit(operations).lower(items, totals)
    assert "scatter" not in lowered.as_text()
    sums, copies = np.einsum("ig,aib->agb", member, items), totals[:, groups.ids]
    maxima = np.where(member[:, :, None], items[:, :, None], -np.inf).max(1, initial=-np.inf)
    got = lowered.compile()(items, totals)
    for ours, expected in zip(got, [sums, sums, copies, copies, maxima], strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("name", GROUPS)
def test_the_last_axis_gives_what_the_first_does(name):
    groups = GROUPS[name]
    items, totals = (np.float32(RNG.normal(size=(n, 3))) for n in (len(groups.ids), groups.count))

    def operations(items, totals, axis):
        reduced = groups.sum(items, axis), groups.max(items, axis), groups.any(items > 0, axis)
        return *reduced, groups.spread(totals, axis)

    both = jax.jit(lambda x, y: (operations(x.T, y.T, 1), operations(x, y, 0)))
    for last, first in zip(*jax.device_get(both(items, totals)), strict=True):
        np.testing.assert_allclose(last.T, first, atol=1e-5)


def test_one_vast_group_does_not_pad_all_the_others():
    groups = Groups.of_sizes(np.r_[5000, np.ones(5000, int)])
    compiled = jax.jit(groups.sum).lower(np.ones(10_000, np.float32)).compile()
    assert compiled.cost_analysis()["flops"] < 50 * 10_000
