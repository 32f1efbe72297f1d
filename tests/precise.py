"""Answers and derivatives from the dense definitions, in 900 digits. Arrays hold mpmath numbers."""

import itertools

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
        table[k, k:] /= table[k, k]
        others = (np.arange(len(table)) != k) & (table[:, k] != 0)
        table[others, k + 1 :] -= np.outer(table[others, k], table[k, k + 1 :])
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
def derivatives(function, point, *directions):
    """The mixed derivatives along the first direction, the first two, and so on. Each is a dict."""
    step, count = mpmath.mpf("1e-60"), len(directions)
    point, *directions = jax.tree.map(exact, [point, *directions])

    def moved(moves):
        taken = list(itertools.compress(directions, moves))
        return {name: x + sum(along[name] * step for along in taken) for name, x in point.items()}

    corners = np.array([function(moved(m)) for m in itertools.product([0, 1], repeat=count)])
    found = []
    for _ in directions:
        corners = np.subtract(*np.split(corners, 2)[::-1]) / step
        found.append(np.asarray(corners[0], float))
    return found


def derivative(function, point, *directions):
    """The mixed derivative along all the directions, by forward differences."""
    return derivatives(function, point, *directions)[-1]
