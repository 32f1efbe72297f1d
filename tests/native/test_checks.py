"""The kernel refuses a plan or arrays that do not fit, and never indexes with them."""

import dataclasses

import jax
import numpy as np
import pytest
import reference

import ctmc_jax as cj
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.rules import native
from ctmc_jax._linalg import library
from ctmc_jax._linalg.derivative import Field, Mode
from ctmc_jax._linalg.native.call import Role

pytestmark = pytest.mark.usefixtures("vectors")

COVERAGE = cj.Coverage.ring(30, 6, 10)
LAYOUT = Layout.of(np.full(10, 6), np.concatenate(COVERAGE.domains).astype(np.int32))
LOGITS = np.random.default_rng(0).normal(size=(19, 60)).astype(np.float32)
LOGITS[:6] *= np.float32([[30], [30], [30], [900], [900], [900]])  # for each kind of number
ROUTINE = native.routine("ctmc", LAYOUT, hard=False)
PLAN, LOGS = ROUTINE.plan, (Role(Field.LOGS),)
BY_CLASS, BY_COLUMN = (jax.ShapeDtypeStruct((19, width), np.float32) for width in (30, 60))


def run(plan=PLAN, roles=LOGS, mode=Mode.VALUE, arrays=(LOGITS,), linear=(), wanted=None):
    wanted = wanted or {Field.LOG_PROBS: BY_CLASS}
    return dataclasses.replace(ROUTINE, plan=plan).run(roles, mode, arrays, dict(linear), wanted)[0]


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
        ({"wanted": {Field.LOG_PROBS: BY_COLUMN}}, "wrong width"),
        ({"roles": ()}, "no role"),
        ({"roles": [Role(Field.LOGS, first=-1)]}, "wrong width"),
        ({"roles": [Role(Field.TIMES)]}, "not taken"),
        ({"roles": [Role(Field.BIAS)]}, "main input is missing"),
        ({"wanted": {Field.BIAS: BY_COLUMN}}, "confused"),
        ({"mode": 7}, "mode is unknown"),
        ({"linear": {Field.FORCING: LOGITS}}, "forcing is no tangent"),
        ({"mode": Mode.JVP, "linear": {0: LOGITS, Field.FORCING: LOGITS}}, "comes with a forcing"),
        (
            {"arrays": [LOGITS, LOGITS[1:]], "roles": [Role(Field.LOGS), Role(Field.BIAS)]},
            "differ in their rows",
        ),
    ],
)
def test_a_call_that_does_not_fit_is_refused(changes, cause):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=f"refuses.*{cause}"):
        run(**changes).block_until_ready()


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"plan": native.routine("m-prod", LAYOUT, hard=False).plan},
        {"mode": Mode.JVP, "linear": {Field.WEIGHT_FORCING: LOGITS, Field.FORCING: LOGITS}},
        {"mode": Mode.VJP, "linear": {Field.LOG_PROBS: LOGITS[:, :30]}, "wanted": {0: BY_COLUMN}},
    ],
    ids=["value", "product", "jvp", "vjp"],
)
def test_no_spoilt_plan_crashes(call):
    """A plan that is wrong but in range may give any answer. The sanitizers watch its indexing."""
    solve, whole = jax.jit(lambda plan: run(**call | {"plan": plan})), call.get("plan", PLAN)
    rng, refusals, start, tables = np.random.default_rng(0), 0, 0, []
    while start < len(whole):
        tables.append(range(start, start := start + 1 + whole[start]))
    for table in 40 * tables:
        plan, place = whole.copy(), rng.choice(table)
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
