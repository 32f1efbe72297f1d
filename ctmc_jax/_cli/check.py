"""`ctmc-jax check`: cases with known answers, on the default device."""

import importlib.metadata
import platform
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import typer

import ctmc_jax as cj
from ctmc_jax._linalg import executor

_TOLERANCE = 1e-4
# Of each row's logarithms. At the last, probabilities are far below float32's least.
_SCALES = 1, 10, 100
_CLASSES, _WIDTH, _CLASSIFIERS, _TIMED_ROWS = 100, 30, 10, 512
_STATES = 40  # enough for an accelerator to use matrix products


class _Case(NamedTuple):
    name: str
    got: Any
    expected: Any

    def error(self) -> float:
        """The largest: absolute where an answer is small, and relative where it is large."""
        got = np.asarray(self.got, float)
        return float((np.abs(got - self.expected) / np.maximum(1, np.abs(self.expected))).max())


def check() -> None:
    """Check this installation's answers and speed on this device. Fails on a wrong answer."""
    packages = ("ctmc-jax", "jax", "jaxlib", "numpy")
    found = (each for name in packages for each in importlib.metadata.distributions(name=name))
    versions = (f"{each.name} {each.version}" for each in found)
    print(f"Versions: {', '.join(versions)}, Python {platform.python_version()}")
    print(f"Device: {jax.devices()[0].device_kind}, on {platform.system()} {platform.machine()}")
    print(f"Executor: {executor.describe()}\n\n{'case':<46}largest error", flush=True)
    coverage, rng = cj.Coverage.ring(_CLASSES, _WIDTH, _CLASSIFIERS), np.random.default_rng(0)
    logits = rng.normal(size=(_TIMED_ROWS, _CLASSIFIERS * _WIDTH)).astype(np.float32)
    merge = jax.jit(lambda z: cj.combine(coverage, logits=z).probs)

    def cases() -> Iterator[_Case]:
        exact = _by_lu(np, coverage, logits[:8].astype(float))
        yield _Case("classifiers that disagree", np.asarray(merge(logits))[:8] / exact, 1)
        yield from _classifiers_that_agree(coverage, rng)
        yield from _reversible_chains(rng)
        yield from _births()

    wrong = 0
    for case in cases():
        is_right = case.error() <= _TOLERANCE
        wrong += not is_right
        print(f"{case.name:<46}{case.error():13.1e}  {'ok' if is_right else 'WRONG'}", flush=True)

    by_lu = jax.jit(lambda z: _by_lu(jnp, coverage, z))
    ours, lu = (1e6 * _seconds(solve, logits) / _TIMED_ROWS for solve in (merge, by_lu))
    print(
        f"\nA row of {_CLASSIFIERS} classifiers and {_CLASSES} classes, in a "
        f"batch of {_TIMED_ROWS}, takes {ours:.3g} microseconds. Dense LU takes {lu:.3g}."
    )
    if wrong:
        print(f"Cases off by more than {_TOLERANCE:g}: {wrong}. Please report this output.")
        raise typer.Exit(1)
    print("Every answer is right.")


def _classifiers_that_agree(coverage: cj.Coverage, rng: np.random.Generator) -> Iterator[_Case]:
    """Classifiers that share one logit for each class merge to the softmax of those logits."""
    columns = np.concatenate(coverage.domains)
    return _softmax_cases(
        "classifiers that agree",
        lambda logits: cj.combine(coverage, logits=logits[:, columns]).log_probs,
        _logs(rng, coverage.num_classes),
    )


def _reversible_chains(rng: np.random.Generator) -> Iterator[_Case]:
    """Log-rates s_ij + g_j, with s symmetric, are in detailed balance with the softmax of g."""
    half = _logs(rng, _STATES, _STATES)
    symmetric = np.where(np.eye(_STATES, dtype=bool), -np.inf, half + half.mT)
    return _softmax_cases(
        "reversible chains",
        lambda logs: cj.stationary(log_rates=symmetric + logs[:, None]).log_probs,
        _logs(rng, _STATES),
    )


def _softmax_cases(name: str, solve: Callable, logs: np.ndarray) -> Iterator[_Case]:
    """For a function that should be `log_softmax`: its value, and its first entry's gradient."""

    def first(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_probs = solve(logs)
        return log_probs[:, 0].sum(), log_probs

    gradient, got = jax.device_get(jax.jit(jax.grad(first, has_aux=True))(logs))
    exact = logs - np.logaddexp.reduce(logs.astype(float), axis=1, keepdims=True)
    yield _Case(name, got[0], exact[0])
    yield _Case(f"{name}, past float32's range", got[1:], exact[1:])
    yield _Case(f"{name}, gradient", gradient, np.eye(1, logs.shape[1]) - np.exp(exact))


def _births() -> Iterator[_Case]:
    """A chain that only steps on waits 1 / rate in each state, and leaves the first as e^−t."""
    births = np.array([1, 1e-6, 1e3], np.float32)
    rates = np.diag(births, 1)
    waits = np.cumsum(1 / births[::-1].astype(float))[::-1]
    yield _Case("hitting times", cj.hitting_times(rates, targets=3).times, np.append(waits, 0))
    later = cj.transient(rates, initial=np.eye(4)[0], times=2.0)
    yield _Case("a distribution at a given time", later.log_probs[0], -2)


def _logs(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """A row at each scale, in eighths, so that float32 adds them exactly."""
    return np.array([np.round(8 * s * rng.normal(size=shape)) / 8 for s in _SCALES], np.float32)


def _by_lu(xp: Any, coverage: cj.Coverage, logits: Any) -> Any:
    """The definition, in NumPy or JAX: i goes to j at the rate Σ_k p_k(j), over the k with both."""
    size, domains = coverage.num_classes, np.array(coverage.domains)
    place = np.eye(size, dtype=logits.dtype)[domains]
    odds = xp.exp(logits.reshape(-1, *domains.shape))
    probs = (odds / odds.sum(-1, keepdims=True)).swapaxes(0, 1) @ place
    inflow = probs.transpose(1, 2, 0) @ place.sum(1)
    balance = inflow - xp.eye(size) * inflow.sum(1, keepdims=True)
    # Adding 1 to every entry folds in that the probabilities sum to 1.
    return xp.linalg.solve(balance + 1, xp.ones(size))


def _seconds(solve: Callable, logits: np.ndarray) -> float:
    """The quickest of a few calls, which leaves out the one that compiles."""
    on_device = jax.device_put(logits)
    return min(timeit.repeat(lambda: solve(on_device).block_until_ready(), number=1, repeat=5))
