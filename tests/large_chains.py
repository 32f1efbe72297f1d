"""Sparse chains that are large enough to be solved by fronts, and whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.special import log_softmax

import ctmc_jax as cj

SIDE = 19
COPIES = SIDE**2


def queues(side, service=2.0):
    """Two independent queues with arrivals at rate 1."""
    one = scipy.sparse.diags_array([1.0, service], offsets=[1, -1], shape=(side, side))
    return cj.EdgeList.from_matrix(scipy.sparse.kronsum(one, one))


def log_probs_of_queues(side, service=2.0):
    return log_softmax(-np.log(service) * np.add.outer(range(side), range(side)).ravel())


def beside_queues(small, log=False):
    """A small dense chain `[..., n, n]` that runs beside two queues, whose `COPIES` states it
    ignores. Summed over those, every answer is the small chain's."""
    size, grid = small.shape[-1], queues(SIDE)
    source, target = np.indices((size, size)).reshape(2, -1, 1) * COPIES + np.arange(COPIES)
    shift = COPIES * np.arange(size)[:, None]
    fixed = np.tile(np.log(grid.values) if log else grid.values, (*small.shape[:-2], size))
    moving = jnp.repeat(small.reshape(*small.shape[:-2], -1), COPIES, -1)
    return cj.EdgeList(
        np.r_[source.ravel(), (grid.sources + shift).ravel()],
        np.r_[target.ravel(), (grid.targets + shift).ravel()],
        jnp.concatenate([moving, fixed.astype(moving.dtype)], -1),
    )


def marginal(probs):
    """The small chain's share of a distribution."""
    return probs.reshape(*probs.shape[:-1], -1, COPIES).sum(-1)


def tangle(size=1100, seed=0):
    """A ring with one-way links to states nearby and a few far away, some repeated or loops."""
    rng, ring = np.random.default_rng(seed), np.arange(size)
    sources = np.r_[ring, rng.integers(size, size=3 * size)]
    reach = np.where(rng.random(3 * size) < 0.1, size, 9)
    targets = (sources + np.r_[np.ones(size, int), rng.integers(-reach, reach)]) % size
    return cj.EdgeList(sources, targets, rng.lognormal(size=4 * size))


@jax.jit
def generator(edges, values=None):
    """The dense definition."""
    rates = jnp.zeros((edges.num_states,) * 2)
    rates = rates.at[edges.sources, edges.targets].add(edges.values if values is None else values)
    return rates - jnp.diag(rates.sum(1))
