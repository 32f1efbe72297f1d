"""A directory takes back the run that it holds, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import adam, adamw, chain, sgd

from ctmc_jax import Coverage, nn

MASK = np.float32([[1, 0, 1]] * 3)


def loss_fn(model, x):
    return jnp.mean(model(x) ** 2)


def start(directory, tx, steps):
    """Claims the directory for a run of that length, and stops before its second step."""

    def batches(step):
        if step:
            raise InterruptedError
        return np.ones(3, np.float32)

    with pytest.raises(InterruptedError):
        model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        nn.train(model, tx, loss_fn, batches, steps=steps, directory=directory)


def by_variable(kernel, bias):
    def labels(params):
        return type(params)({name: name for name in params})

    return optax.multi_transform({"kernel": adam(kernel), "bias": adam(bias)}, labels)


def pruned(betas):
    def prune(updates, _):
        return type(updates)({**updates, "kernel": updates["kernel"] * MASK})

    return chain(adam(0.1, *betas), optax.stateless(prune))


def decay(boundaries):
    return sgd(optax.piecewise_constant_schedule(0.1, boundaries))


OPTIMIZERS = {
    "swapped betas": (lambda b: adam(0.1, *b), (0.9, 0.999), (0.999, 0.9)),
    "second beta": (lambda b2: adam(0.1, b2=b2), 0.999, 0.99),
    "swapped rate and momentum": (lambda pair: sgd(*pair), (0.5, 0.9), (0.9, 0.5)),
    "nesterov": (lambda on: sgd(0.1, 0.9, nesterov=on), False, True),
    "sign": (sgd, 1.0, -1.0),
    "epsilon": (lambda eps: adam(0.1, eps=eps), 1e-8, 1e-7),
    "small weight decay": (lambda size: adamw(1e-3, weight_decay=size), 1e-5, 2e-5),
    "clipping": (lambda norm: chain(optax.clip_by_global_norm(norm), adam(0.1)), 1.0, 5.0),
    "order": (lambda way: chain(*[optax.clip(1.0), sgd(0.1)][::way]), 1, -1),
    "momentum of signs": (lambda b1: optax.lion(0.1, b1), 0.9, 0.5),
    "swapped groups": (lambda rates: by_variable(*rates), (0.1, 0.01), (0.01, 0.1)),
    "late decays": (decay, {6000: 0.5, 9000: 0.1}, {6000: 0.1, 9000: 0.5}),
    "accumulated": (lambda rate: optax.MultiSteps(sgd(rate), 64), 0.1, 0.2),
    "factored": (lambda rate: optax.adafactor(rate, min_dim_size_to_factor=3), 0.1, 0.2),
    "with a mask of full size": (pruned, (0.9, 0.999), (0.999, 0.9)),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "swapped betas"))
        for name in OPTIMIZERS
    ],
)
def test_an_optimizer_resumes_only_with_its_own_settings(tmp_path, name):
    build, own, other = OPTIMIZERS[name]
    start(tmp_path, build(own), 10_000)
    with pytest.raises(ValueError, match=r"it differs in its hyperparameters\."):
        start(tmp_path, build(other), 10_000)
    start(tmp_path, build(own), 10_000)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 8])
def test_a_very_long_run_starts_and_is_known_by_the_end_of_its_schedule(tmp_path, every):
    def late(factor):
        return optax.MultiSteps(decay({900_000_000 // every: factor}), every)

    start(tmp_path, own := late(0.5), 10**9)
    with pytest.raises(ValueError, match="hyperparameters"):
        start(tmp_path, late(0.25), 10**9)
    start(tmp_path, own, 10**9)


def each(function):
    return optax.stateless(lambda updates, _: jax.tree.map(function, updates))


@pytest.mark.slow
@pytest.mark.parametrize(
    "awkward",
    [
        each(lambda update: update * (1 / (len(update) // 3))),
        each(lambda update: jax.lax.with_sharding_constraint(update, jax.P())),
        optax.GradientTransformation(
            lambda params: jax.tree.map(lambda _: jnp.zeros(()), params),
            lambda updates, *_: (updates, updates),
        ),
    ],
    ids=["needs its shapes", "needs a mesh", "has a state that grows"],
)
def test_an_optimizer_that_cannot_be_tried_still_trains_and_is_told_apart(tmp_path, awkward):
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))):
        start(tmp_path, own := chain(awkward, sgd(0.1)), 10)
        with pytest.raises(ValueError, match="hyperparameters"):
            start(tmp_path, chain(awkward, sgd(0.2)), 10)
        start(tmp_path, own, 10)


@pytest.mark.slow
def test_the_trial_does_not_repeat_an_optimizer_s_side_effects(tmp_path):
    def noting(updates, _):
        jax.debug.callback(lambda: calls.append(1))
        return updates

    calls = []
    start(tmp_path, chain(sgd(0.1), optax.stateless(noting)), 100)
    jax.effects_barrier()
    assert len(calls) == 2  # One step for the first loss, and the one that is kept.


def test_an_optimizer_may_be_written_another_way(tmp_path):
    start(tmp_path, sgd(0.125), 10)
    start(tmp_path, chain(optax.scale(0.5), optax.scale(-0.25)), 10)


@pytest.mark.slow
def test_a_schedule_may_be_continued_but_not_stretched(tmp_path):
    start(tmp_path, sgd(optax.linear_schedule(0.1, 0.01, 10)), 10)
    with pytest.raises(ValueError, match=r"hyperparameters.*planned for 10 steps"):
        start(tmp_path, sgd(optax.linear_schedule(0.1, 0.01, 20)), 20)

    def continued(to):
        legs = [optax.linear_schedule(0.1, 0.01, 10), optax.linear_schedule(0.01, to, 10)]
        return sgd(optax.join_schedules(legs, [10]))

    start(tmp_path, continued(0.0), 20)
    with pytest.raises(ValueError, match="hyperparameters"):
        start(tmp_path, continued(0.01), 20)


class OwnEnsemble(nnx.Module):
    def __init__(self, members, coverage):
        self.members, self.coverage = nnx.List(members), coverage


@pytest.mark.parametrize("kind", [nn.Ensemble, pytest.param(OwnEnsemble, marks=pytest.mark.slow)])
def test_another_order_of_the_classes_is_refused(tmp_path, kind):
    def build(coverage):
        return kind([nnx.Linear(1, 2, rngs=nnx.Rngs(k)) for k in range(2)], coverage)

    def loss(model, x):
        return model.members[0](x).sum()

    def train(model):
        nn.train(model, tx, loss, lambda _: np.ones(1), steps=0, directory=tmp_path)

    tx = sgd(0.1)
    domains = [["dog", "fox"], ["cat", "dog"]]
    train(build(Coverage(domains[:1]).extend(domains[1:])))
    for use in (train, lambda model: nn.load_best(model, tmp_path)):
        use(build(Coverage(domains, ["dog", "fox", "cat"])))
        with pytest.raises(ValueError, match=r"ensemble 0 was trained as class 'dog', .* 'cat'"):
            use(build(Coverage(domains)))
