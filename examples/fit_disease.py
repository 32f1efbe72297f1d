"""
Fit a disease model to panel data
=================================

Patients move between mild and severe illness, and may die. We see each one only at irregular
visits, but learn the day of a death. We estimate the rates of these moves, what a treatment does to
each, and how they change after two years, with standard errors. The patients are simulated, so the
true values are known.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.stats

import ctmc_jax as cj

# %%
# The model
# ---------
# List the moves that can happen, and the times at which their rates change. The logarithm of each
# rate is linear in the *terms*: the constant 1, the covariates, and a 0 or 1 for each later period.
# So the parameters are `[terms, moves]`.

STATES = ["mild", "severe", "dead"]  # with death last
MOVES = [(0, 1), (1, 0), (0, 2), (1, 2)]
CHANGES = [2.0]  # years
TERMS = ["yearly rate", "ratio with treatment", "ratio after two years"]
TRUTH = np.log([[0.4, 0.3, 0.05, 0.3], [0.5, 1.5, 1.0, 0.7], [1.5, 1.0, 2.0, 1.0]])

SOURCES, TARGETS = np.transpose(MOVES)
DEAD, CENSORED = len(STATES) - 1, -1
PERIODS = np.r_[0, CHANGES, np.inf]


def terms(covariates: np.ndarray, period: int) -> np.ndarray:
    later = np.tile(np.arange(len(CHANGES)) + 1 == period, (len(covariates), 1))
    return np.c_[np.ones(len(covariates)), covariates, later]


# %%
# The data
# --------
# Your data is a table with a row for each visit, sorted by patient and then by time. Its columns
# are the patient, the time, the state as an index into `STATES`, and any covariates. A death has
# its exact time. A patient's last row may be `CENSORED`: alive, in an unknown state.


def simulate_visits(patient: int, rng: np.random.Generator) -> list[tuple]:
    treated, times, states, now = patient % 2, [0.0], [int(rng.integers(2))], 0.0
    while states[-1] != DEAD:
        period = int(np.searchsorted(CHANGES, now, "right"))
        rates = np.exp(terms(np.array([treated]), period) @ TRUTH)[0]
        waits = np.where(states[-1] == SOURCES, rng.exponential(1 / rates), np.inf)
        now = min(now + waits.min(), PERIODS[period + 1])
        times.append(now)
        states.append(TARGETS[waits.argmin()] if now < PERIODS[period + 1] else states[-1])
    end = min(now, 5)
    days = np.r_[0, rng.uniform(0.25, 1.25, 20).cumsum()]
    seen = [(day, states[np.searchsorted(times, day, "right") - 1]) for day in days[days < end]]
    seen.append((end, DEAD if now == end else CENSORED))
    return [(patient, day, state, treated) for day, state in seen]


rng = np.random.default_rng(0)
visits = np.concatenate([simulate_visits(patient, rng) for patient in range(1000)])
print(f"{len(visits):,} visits: patient, time, state, treated\n{visits[:4].round(2)}")

# %%
# The likelihood
# --------------
# Each pair of consecutive visits is one row of a batch, with its own rates, start and time. Its
# distribution is carried through the part of each period that lies between the two visits. The
# likelihood is then the chance of the state seen, or for a censored patient that of being alive.
# For a death, it is the chance of each state just before, times that state's rate of dying.

same_patient = visits[:-1, 0] == visits[1:, 0]
earlier, later = visits[:-1][same_patient], visits[1:][same_patient]
before, after = earlier[:, 2].astype(int), later[:, 2].astype(int)
spans = np.diff(PERIODS.clip(earlier[:, 1:2], later[:, 1:2])).T
designs = np.stack([terms(earlier[:, 3:], period) for period in range(len(spans))])
last_design = designs[np.searchsorted(CHANGES, later[:, 1]), np.arange(len(later))]
one_hot = np.eye(len(STATES))
possible = np.where(after[:, None] == CENSORED, 1 - one_hot[DEAD], one_hot[after])
fatal = one_hot[SOURCES] * (TARGETS == DEAD)[:, None]


def chains(log_rates: jax.Array | np.ndarray) -> cj.EdgeList:
    return cj.EdgeList(SOURCES, TARGETS, log_rates, len(STATES))


@jax.jit
def log_likelihoods(parameters: jax.Array) -> jax.Array:
    probs = jnp.asarray(one_hot[before])
    for design, span in zip(designs, spans, strict=True):
        probs = cj.transient(log_rates=chains(design @ parameters), initial=probs, times=span).probs
    dying = jnp.exp(last_design @ parameters) @ fatal
    return jnp.log(jnp.sum(probs * jnp.where(after[:, None] == DEAD, dying, possible), axis=1))


# %%
# The fit
# -------
# Each row's gradient is its *score*. The scores' outer products estimate the Fisher information,
# which gives a safe Newton step (the BHHH method). The Hessian then gives the standard errors.

scores_at = jax.jit(jax.jacfwd(log_likelihoods))

# Start from the crude rates: the moves seen, over the time spent in the state that they leave.
estimate = np.zeros((designs.shape[2], len(MOVES)))
for move, (source, target) in enumerate(MOVES):
    moved = np.sum((before == source) & (after == target))
    estimate[0, move] = np.log((moved + 1) / spans[:, before == source].sum())

if (impossible := ~np.isfinite(log_likelihoods(estimate))).any():
    raise ValueError(f"MOVES cannot explain the visits of patients {earlier[impossible, 0]}.")

for _ in range(100):
    scores = np.asarray(scores_at(estimate), float).reshape(len(later), -1)
    step = np.linalg.solve(scores.T @ scores, scores.sum(axis=0))
    estimate += step.reshape(estimate.shape) / max(1, np.abs(step).max())
    if np.abs(step).max() < 1e-4:
        break
else:
    raise RuntimeError("The fit did not converge. The data may say too little about some move.")

hessian = jax.jit(jax.hessian(lambda parameters: log_likelihoods(parameters).sum()))(estimate)
covariance = np.linalg.inv(-np.asarray(hessian, float).reshape(estimate.size, -1))
errors = np.sqrt(np.diag(covariance)).reshape(estimate.shape)
print(f"-2 log-likelihood: {-2 * np.asarray(log_likelihoods(estimate), float).sum():.3f}")

names = [f"{STATES[source]} → {STATES[target]}" for source, target in MOVES]
print(" " * 14 + "".join(f"{term:>24}" for term in TERMS))
for name, values, spreads in zip(names, np.exp(estimate).T, errors.T, strict=True):
    cells = (f"{x:.3f} ± {x * spread:.3f}" for x, spread in zip(values, spreads, strict=True))
    print(f"{name:14}" + "".join(f"{cell:>24}" for cell in cells))

# %%
# What it predicts
# ----------------
# The years that a mild, untreated patient can expect in each state, of the first ten.

probs, years = one_hot[0], np.zeros(len(STATES))
for period, span in enumerate(np.diff(PERIODS.clip(0, 10))):
    untreated = chains(terms(np.zeros_like(earlier[:1, 3:]), period)[0] @ estimate)
    years += np.asarray(cj.occupation_times(log_rates=untreated, initial=probs, times=span).times)
    probs = cj.transient(log_rates=untreated, initial=probs, times=span).probs
print(", ".join(f"{state} {each:.2f}" for state, each in zip(STATES, years, strict=True)))

# %%
# Few patients die of the mild illness, so that move has the widest intervals.

figure, panels = plt.subplots(1, len(TERMS), figsize=(10, 3.4), sharey=True, layout="constrained")
for axes, term, value, error, true in zip(panels, TERMS, estimate, errors, TRUTH, strict=True):
    axes.hlines(names, np.exp(value - 1.96 * error), np.exp(value + 1.96 * error))
    axes.plot(np.exp(value), names, "o", label="estimate, with its 95% interval")
    axes.plot(np.exp(true), names, "kx", label="simulated truth")
    axes.set_xscale("log", subs=[2, 5])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.set_xlabel(term)
for axes in panels[1:]:
    axes.axvline(1, color="0.5", linestyle=":")
panels[0].invert_yaxis()
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
plt.show()

# %%
# Check
# -----
# If the estimates and their covariance are right, this distance from the truth has a χ²
# distribution, and lies between these bounds 998 times in 1,000. With real data, drop this check
# and whatever else uses `TRUTH`.

miss = (estimate - TRUTH).ravel()
low, high = scipy.stats.chi2.ppf([0.001, 0.999], estimate.size)
assert low < miss @ np.linalg.solve(covariance, miss) < high
