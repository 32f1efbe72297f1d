"""Large sparse chains from queueing, chemistry, epidemics and single-cell biology."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

import ctmc_jax as cj

# A change in two counts, and its rate.
Move = tuple[int, int, float | Callable[[np.ndarray, np.ndarray], np.ndarray]]

_NEIGHBOURS, _FATES = 30, 3


@functools.cache
def grid(side: int) -> cj.EdgeList:
    """Two independent queues, with π(i, j) ∝ 2^−(i+j)."""
    return _counts(np.ones((side, side), bool), [(1, 0, 1), (0, 1, 1), (-1, 0, 2), (0, -1, 2)])


@functools.cache
def tandem(side: int) -> cj.EdgeList:
    """Two queues in a row. The first waits while the second is full."""
    return _counts(np.ones((side, side), bool), [(1, 0, 1), (-1, 1, 1.25), (0, -1, 1.5)])


@functools.cache
def overloaded(side: int) -> cj.EdgeList:
    """`tandem` with arrivals at 125. With 316 to a side, π spans 1,056 orders of magnitude."""
    return _counts(np.ones((side, side), bool), [(1, 0, 125), (-1, 1, 1.25), (0, -1, 1.5)])


@functools.cache
def polling(stations: int) -> cj.EdgeList:
    """A server that looks at one-place stations in turn, as in PRISM's benchmark suite.

    State 0 is empty, with the server about to look at the first station.
    """
    station, serving, full = _polling_states(stations)
    state = np.zeros((stations, 2, 2**stations), int)
    state[station, serving, full] = sources = np.arange(len(full))
    own, starts = 1 << station, (serving == 0) & (full >> station & 1 == 1)
    moved = state[(station + 1) % stations, 0, full & ~own]
    columns = [
        (sources, np.where(starts, state[station, 1, full], moved), np.where(serving, 1, 200))
    ]
    for bit in 1 << np.arange(stations):
        empty = full & bit == 0
        filled = state[station, serving, full | bit][empty]
        columns.append((sources[empty], filled, np.full(len(filled), 1 / stations)))
    sources, targets, rates = map(np.concatenate, zip(*columns, strict=True))
    return cj.EdgeList(sources, targets, rates)


def first_served(stations: int) -> np.ndarray:
    """Masks of the states of `polling` in which the first station is served, and the second."""
    station, serving, _ = _polling_states(stations)
    return (serving == 1) & (station == np.arange(2)[:, None])


def _polling_states(stations: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where the server is, whether it serves, and a bit for each station that is full."""
    station, serving, full = np.indices((stations, 2, 2**stations)).reshape(3, -1)
    possible = serving <= (full >> station & 1)
    return station[possible], serving[possible], full[possible]


@functools.cache
def toggle(side: int) -> cj.EdgeList:
    """Two genes that repress each other. One of its two wells is at the counts (2, 60)."""
    moves: list[Move] = [
        (1, 0, lambda a, b: 60 / (1 + (b / 20) ** 2)),
        (0, 1, lambda a, b: 60 / (1 + (a / 20) ** 2)),
        (-1, 0, lambda a, b: a),
        (0, -1, lambda a, b: b),
    ]
    return _counts(np.ones((side, side), bool), moves)


@functools.cache
def epidemic(people: int) -> cj.EdgeList:
    """The SIR model, by how many have recovered and how many are ill. State 1 has one ill."""
    allowed = np.add.outer(range(people + 1), range(people + 1)) <= people
    infection = (0, 1, lambda over, ill: 3 * ill * (people - over - ill) / people)
    return _counts(allowed, [infection, (1, -1, lambda over, ill: ill)])


@functools.cache
def enzyme(substrate: int) -> cj.EdgeList:
    """Stiff Michaelis–Menten kinetics of 36 enzymes, by the counts of product and complex."""
    allowed = np.add.outer(range(substrate + 1), range(37)) <= substrate
    moves: list[Move] = [
        (0, 1, lambda made, bound: 1e3 * (36 - bound) * (substrate - made - bound)),
        (0, -1, lambda made, bound: 1e5 * bound),
        (1, -1, lambda made, bound: bound),
    ]
    return _counts(allowed, moves)


@functools.cache
def cells(count: int) -> cj.EdgeList:
    """Cells in 10 dimensions, on a stem that splits in three. Each moves to its 30 nearest, and
    to those that it is nearest to, more readily towards the tips. They are in order of age."""
    rng, age = np.random.default_rng(0), np.linspace(0, 2, count)
    points = rng.normal(0, 0.05, (count, 10))
    points[:, 0] += age.clip(max=1)
    points[np.arange(count), 1 + np.arange(count) % _FATES] += (age - 1).clip(min=0)
    nearest = KDTree(points).query(points, _NEIGHBOURS + 1)[1][:, 1:]
    pairs = np.stack([np.repeat(np.arange(count), _NEIGHBOURS), nearest.ravel()])
    sources, targets = np.unique(np.c_[pairs, pairs[::-1]], axis=1)
    return cj.EdgeList(sources, targets, np.exp(5 * (age[targets] - age[sources])))


def fates(count: int) -> np.ndarray:
    """Masks of the 30 oldest cells on each branch."""
    cell = np.arange(count)
    return (cell % _FATES == np.arange(_FATES)[:, None]) & (cell >= count - 30 * _FATES)


def _counts(allowed: np.ndarray, moves: Sequence[Move]) -> cj.EdgeList:
    """The chain on the allowed pairs of counts, which are numbered in order."""
    a, b = np.nonzero(allowed)
    state = np.full(np.add(allowed.shape, 1), -1)
    state[a, b] = np.arange(len(a))
    columns = []
    for da, db, rate in moves:
        rates = np.broadcast_to(rate(a, b) if callable(rate) else rate, a.shape)
        targets = state[a + da, b + db]
        [sources] = np.nonzero((targets >= 0) & (rates > 0))
        columns.append((sources, targets[sources], rates[sources]))
    sources, targets, rates = map(np.concatenate, zip(*columns, strict=True))
    return cj.EdgeList(sources, targets, rates)
