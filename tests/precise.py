"""Answers and derivatives from the dense definitions, in 900 digits. Arrays hold mpmath numbers."""

import itertools
import math

import jax
import mpmath
import numpy as np

exp, log = (np.frompyfunc(function, 1, 1) for function in (mpmath.exp, mpmath.log))


def exact(array):
    return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(array, float))


def solve(matrix, right):
    """Gauss–Jordan elimination, for a matrix that is diagonally dominant."""
    table = np.column_stack([matrix, right])
    for k in range(len(table)):
        table[k] /= table[k, k]
        others = np.arange(len(table)) != k
        table[others] -= np.outer(table[others, k], table[k])
    return table[:, len(table) :].reshape(np.shape(right))


def negated_generator(rates):
    rates = rates * (1 - np.eye(len(rates), dtype=int))
    return np.diag(rates.sum(1)) - rates


def limit(rates, start=None):
    """The mean distribution over a time of 1e450."""
    start = exact(np.ones(len(rates))) if start is None else start
    system = negated_generator(rates) + np.eye(len(rates), dtype=int) * mpmath.mpf("1e-450")
    mass = solve(system.T, start)
    return mass / mass.sum()


def until_stopped(rates, target, right):
    """The h that solves −Qh = right, on the states that are no targets."""
    return solve(negated_generator(rates)[~target][:, ~target], right)


def ensemble_rates(coverage, odds, weights):
    rates, ends = (
        exact(np.zeros((coverage.num_classes,) * 2)),
        np.cumsum([*map(len, coverage.domains)]),
    )
    for domain, own, weight in zip(
        coverage.domains, np.split(odds, ends[:-1]), weights, strict=True
    ):
        places = [coverage.classes.index(label) for label in domain]
        rates[np.ix_(places, places)] += own * (weight / own.sum())
    return rates


@mpmath.workdps(900)
def derivative(function, point, *directions):
    """The mixed derivative along some directions, by forward differences. Each is a dict."""
    step, total = mpmath.mpf("1e-60"), 0
    point, *directions = jax.tree.map(exact, [point, *directions])
    for moves in itertools.product([0, 1], repeat=len(directions)):
        moved = {
            name: x
            + sum(
                along[name] * (step * move) for move, along in zip(moves, directions, strict=True)
            )
            for name, x in point.items()
        }
        total += function(moved) * math.prod(2 * move - 1 for move in moves)
    return np.asarray(total / step ** len(directions), float)
