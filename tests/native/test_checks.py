"""The kernel refuses a plan or arrays that do not fit, and never indexes with them."""

import dataclasses

import jax
import numpy as np
import pytest
import reference

import ctmc_jax as cj
from ctmc_jax._linalg.evidence import Evidence
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.native import call, library
from ctmc_jax._linalg.native.call import Field, Mode, Role

pytestmark = pytest.mark.usefixtures("vectors")

COVERAGE = cj.Coverage.ring(30, 6, 10)
LAYOUT = Layout.of(np.full(10, 6), np.concatenate(COVERAGE.domains).astype(np.int32))
LOGITS = np.random.default_rng(0).normal(size=(19, 60)).astype(np.float32)
LOGITS[:6] *= np.float32([[30], [30], [30], [900], [900], [900]])  # for each kind of number
LOG_PROBS = call.merge(LAYOUT, Evidence(logits=[LOGITS]), hard=False).only([1])
PLAN = LOG_PROBS.plan()
BY_CLASS = jax.ShapeDtypeStruct((30,), np.float32)


def run(arrays=(LOGITS,), output=BY_CLASS, plan=PLAN, **changes):
    changed = dataclasses.replace(LOG_PROBS, plan=lambda: plan, **changes)
    return np.asarray(changed(arrays, [output])[0])


def test_the_call_that_the_other_tests_spoil_is_right():
    reference.assert_log_close(run()[6:], reference.log_ctmc(COVERAGE, LOGITS[6:]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"plan": PLAN[:-1]}, "cut short"),
        ({"plan": PLAN[:0]}, "cut short"),
        ({"plan": np.append(PLAN[:-1], np.int32(10**6))}, "out of range"),
        ({"arrays": [LOGITS[:, :-1]]}, "wrong width"),
        ({"arrays": [LOGITS.astype(np.int32)]}, "wrong type"),
        ({"arrays": [LOGITS.astype(np.float16)]}, "wrong type"),
        ({"output": jax.ShapeDtypeStruct((29,), np.float32)}, "wrong width"),
        ({"results": ()}, "no role"),
        ({"operands": (Role(Field.LOGS, first=-1),)}, "wrong width"),
        ({"operands": (Role(99),)}, "not taken"),
        ({"operands": (Role(Field.BIAS),)}, "main input is missing"),
        ({"results": (Role(Field.BIAS),)}, "confused"),
        ({"mode": 7}, "mode is unknown"),
        ({"mode": Mode.VJP}, "belong to the mode"),
        (
            {"arrays": [LOGITS, LOGITS[1:]], "operands": (Role(Field.LOGS), Role(Field.BIAS))},
            "differ in their rows",
        ),
    ],
)
def test_a_call_that_does_not_fit_is_refused(changes, cause):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=f"refuses.*{cause}"):
        run(**changes)


@pytest.mark.parametrize("mode", list(Mode))
def test_no_spoilt_plan_crashes(mode):
    """A plan that is wrong but in range may give any answer. The sanitizers watch its indexing."""
    arrays, chosen, output = [LOGITS], LOG_PROBS, BY_CLASS
    if mode != Mode.VALUE:
        arrays, chosen = [LOGITS, LOGITS], LOG_PROBS.pushed([0])
    if mode == Mode.VJP:
        arrays, chosen = [LOGITS, LOGITS[:, :30]], chosen.transposed([1], [0])
        output = jax.ShapeDtypeStruct((60,), np.float32)
    solve = jax.jit(lambda plan: dataclasses.replace(chosen, plan=lambda: plan)(arrays, [output]))

    rng, refusals, start, tables = np.random.default_rng(0), 0, 0, []
    while start < len(PLAN):
        tables.append(range(start, start := start + 1 + PLAN[start]))
    for table in 40 * tables:
        plan, place = PLAN.copy(), rng.choice(table)
        plan[place] = rng.choice([-1, 0, 1, plan[place] - 1, plan[place] + 1, 40, 999, 2**31 - 1])
        try:
            jax.block_until_ready(solve(plan))
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            assert "kernel refuses the call" in str(error)
            refusals += 1
    assert 10 * len(tables) < refusals < 40 * len(tables)


def test_each_instruction_set_is_its_own_target(vectors):
    text = jax.jit(lambda z: cj.combine(COVERAGE, logits=z)).lower(LOGITS).as_text()
    assert f"ensemble_{vectors}_v" in text
    assert library.instruction_set() == vectors
