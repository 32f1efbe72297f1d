"""The order of elimination."""

import numpy as np
import pytest

from ctmc_jax._linalg.plan import Pattern


@pytest.mark.parametrize("pendant", [False, True])
def test_a_grid_is_thinned_to_a_small_core_whatever_its_first_state(pendant):
    state = pendant + np.arange(70**2).reshape(70, 70)
    sources = np.r_[0, state[1:].ravel(), state[:, 1:].ravel()]
    targets = np.r_[1, state[:-1].ravel(), state[:, :-1].ravel()]
    plan = Pattern(state.max() + 1, sources, targets).plan
    assert plan.core < 70**2 / 4
    assert plan.core + plan.rounds.sum() == state.max() + 2
    np.testing.assert_array_equal(np.sort(plan.position), 1 + np.arange(state.max() + 1))
