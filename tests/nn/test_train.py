import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from ctmc_jax import Coverage, nn
from ctmc_jax._base import storage

STEPS = 6
ADAM = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.05, 2, STEPS))


class Net(nnx.Module):
    def __init__(self, seed=0, width=4):
        rngs = nnx.Rngs(seed)
        self.hidden = nnx.Linear(3, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.hidden(x))).sum(axis=-1)


class Scalar(nnx.Module):
    def __init__(self, value=0.0):
        self.value = nnx.Param(np.float32(value))


@dataclasses.dataclass
class Scaled:
    """A loss that cannot be hashed."""

    factor: float

    def __call__(self, model, x):
        return self.factor * model(x).sum()


def batches(step):
    return np.random.default_rng(step).normal(size=(8, 3)).astype(np.float32)


def squared_error(model, x):
    return jnp.mean((model(x) - x[:, 0]) ** 2)


def distance(model, target):
    return (model.value[...] - target) ** 2 / 2


@nnx.jit
def evaluate(model):
    return squared_error(model, batches(99))


def contents(*nodes):
    def plain(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()

    return [plain(leaf) for leaf in jax.tree.leaves(nnx.state(nodes))]


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run(directory=None, *, seed=0, tx=ADAM, loss=squared_error, data=batches, **options):
    model = Net(seed)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    options = {"steps": STEPS, "evaluate": evaluate, "directory": directory} | options
    result = nn.train(model, optimizer, loss, data, **options)
    return result.log, result.best_step, contents(model, optimizer), contents(result.best)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    return directory, run(directory)


HALVING = optax.sgd(0.5)


def test_gradient_descent_follows_its_closed_form():
    model = Scalar()
    result = nn.train(model, HALVING, distance, lambda step: 1.0, steps=5)
    assert model.value[...] == 1 - 2**-5
    assert [report["training"]["loss"] for report in result.log[1:]] == [
        4.0**-step / 2 for step in range(5)
    ]
    assert (result.best_step, result.best.value[...]) == (5, model.value[...])


def test_reports_average_the_metrics_since_the_last():
    def loss(model, step):
        return distance(model, 1), {"step": step}

    log = nn.train(Scalar(), HALVING, loss, float, steps=50).log
    assert [report["step"] for report in log] == [*range(0, 50, 3), 50]
    assert [report["training"]["step"] for report in log[1:]] == [*range(1, 48, 3), 48.5]


def test_no_steps_leave_the_model_as_it_was():
    result = nn.train(Scalar(3), HALVING, distance, float, steps=0, evaluate=lambda model: 7)
    assert result.log == [{"step": 0, "skipped": 0, "training": {}, "validation": {"loss": 7}}]
    assert result.best.value[...] == 3


@pytest.mark.slow
def test_it_matches_a_plain_flax_loop():
    model = Net()
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(squared_error)(model, x))

    for index in range(STEPS):
        step(model, optimizer, batches(index))
    ours = Net()
    nn.train(ours, ADAM, squared_error, batches, steps=STEPS)
    np.testing.assert_allclose(ours(batches(9)), model(batches(9)), atol=1e-5)


def test_a_second_run_goes_on_with_the_optimizer_s_momentum():
    model = Scalar()
    optimizer = nnx.Optimizer(model, optax.sgd(0.5, momentum=0.5), wrt=nnx.Param)
    for _ in range(2):
        nn.train(model, optimizer, distance, lambda step: 1.0, steps=1)
    assert (model.value[...], optimizer.step[...]) == (0.5 + 0.5 * (0.5 + 0.5), 2)


def test_evaluation_runs_in_inference_mode_and_does_not_disturb_the_run(finished):
    def meddle(model):
        assert model.dropout.deterministic
        assert model.norm.use_running_average
        model.hidden.bias[...] += 1
        return 0

    assert run(evaluate=meddle)[2] == finished[1][2]


def test_the_best_report_is_kept_and_loads_for_inference(tmp_path):
    def error(model):
        value = float(model.value[...])
        return (abs(value - 0.75) if value else np.nan), {"value": value}

    model = Scalar()
    result = nn.train(
        model, HALVING, distance, lambda step: 1.0, steps=4, evaluate=error, directory=tmp_path
    )
    assert (result.best_step, result.best.value[...], model.value[...]) == (2, 0.75, 0.9375)
    assert nn.load_best(Scalar(), tmp_path).value[...] == 0.75
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4"]
    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert (stored["format"], stored["version"], stored["best_step"]) == ("ctmc_jax metrics", 1, 2)
    assert stored["log"][2]["validation"] == {"loss": 0, "value": 0.75}


def test_an_abstract_model_loads_and_meets_a_sharded_batch(finished):
    directory, (*_, best) = finished
    model = nn.load_best(nnx.eval_shape(Net), directory)
    assert contents(model) == best
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    np.testing.assert_allclose(
        model(jax.device_put(batches(0), rows)), model(batches(0)), atol=1e-6
    )


@pytest.mark.parametrize("other", [lambda: Net(width=5), Scalar])
def test_loading_into_another_architecture_is_refused(finished, other):
    with pytest.raises(ValueError, match=r"another architecture: .*(hidden|dropout)"):
        nn.load_best(nnx.eval_shape(other), finished[0])


def test_members_whose_classes_have_moved_neither_load_nor_resume(tmp_path):
    def build(first):
        members = [nnx.Linear(1, 2, rngs=nnx.Rngs(0)) for _ in range(2)]
        return nnx.Sequential(nn.Ensemble(members, Coverage([["dog", "owl"], first])))

    def loss(model, x):
        return sum(model.layers[0].logits(x)).sum()

    def train(model):
        nn.train(model, HALVING, loss, lambda step: np.ones(1), steps=0, directory=tmp_path)

    train(build(["cat", "dog"]))
    nn.load_best(nnx.eval_shape(lambda: build(["cat", "dog"])), tmp_path)
    for use in (train, lambda model: nn.load_best(model, tmp_path)):
        with pytest.raises(ValueError, match="output 0 of member 1 was trained as class 'cat'"):
            use(build(["dog", "cat"]))
    with pytest.raises(ValueError, match="output 1 of member 1 was trained as class 'dog'"):
        nn.load_best(build(["cat"]), tmp_path)


def test_loading_from_an_empty_directory_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        nn.load_best(Scalar(), tmp_path)


def test_an_interrupted_run_resumes_to_the_same_result(finished, tmp_path, monkeypatch):
    def interrupted(step):
        if step == 2:
            raise KeyboardInterrupt
        return batches(step)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, data=interrupted)

    # Once more, between a checkpoint and the log entry that would have vouched for it.
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(storage.Format, "save_json", lambda *_: 1 / 0)
        run(tmp_path)

    asked = []
    assert run(tmp_path, data=lambda step: asked.append(step) or batches(step)) == finished[1]
    assert asked == [0, 2, 3, 4, 5]


def test_a_finished_run_is_loaded_and_left_alone(finished):
    directory, expected = finished
    before = files(directory)
    assert run(directory, data={0: batches(0)}.get) == expected
    assert files(directory) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"steps": STEPS - 1}, "steps"),
        ({"seed": 1}, "initial state"),
        # Its first and last updates are 0, like the stored run's.
        pytest.param(
            {"tx": optax.adam(optax.warmup_cosine_decay_schedule(0, 0.06, 2, STEPS))},
            "hyperparameters",
            marks=pytest.mark.slow,
        ),
        ({"data": lambda step: batches(step + 1)}, "first batch"),
        ({"loss": lambda model, x: squared_error(model, x) * 1.01}, "first loss"),
        ({"evaluate": None}, "use of evaluate"),
    ],
)
def test_the_directory_of_another_run_is_refused_and_left_alone(finished, change, named):
    directory, _ = finished
    before = files(directory)
    with pytest.raises(ValueError, match=f"holds another run: it differs in its {named}"):
        run(directory, **change)
    assert files(directory) == before


def test_a_rate_in_the_optimizer_s_state_and_what_is_frozen_tell_runs_apart(tmp_path):
    def train(rate, name):
        model, tx = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.inject_hyperparams(optax.sgd)(rate)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.PathContains(name))
        nn.train(model, optimizer, Scaled(2), lambda step: np.ones(1), steps=0, directory=tmp_path)

    train(0.1, "kernel")
    with pytest.raises(ValueError, match="differs in its hyperparameters"):
        train(0.2, "kernel")
    with pytest.raises(ValueError, match="differs in its learnt variables"):
        train(0.1, "bias")


@pytest.mark.slow
def test_a_finished_run_goes_on_to_the_result_of_a_longer_one(tmp_path):
    steady = optax.adam(0.05)
    run(tmp_path, tx=steady, steps=3)
    asked = []
    longer = run(tmp_path, tx=steady, data=lambda step: asked.append(step) or batches(step))
    assert longer == run(tx=steady)
    assert asked == [0, 3, 4, 5]
    assert json.loads((tmp_path / "run.json").read_text())["steps"] == STEPS


def test_another_program_s_metrics_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.json").write_text("{}")
    with pytest.raises(ValueError, match="would overwrite something else"):
        run(tmp_path)
    assert files(tmp_path) == {tmp_path / "metrics.json": b"{}"}


def test_another_program_s_checkpoints_are_not_overwritten(tmp_path):
    (tmp_path / "checkpoints" / "0").mkdir(parents=True)
    with pytest.raises(ValueError, match="would overwrite something else"):
        run(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["checkpoints", "0"]


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_non_finite_step_moves_only_the_random_streams(poison):
    def state_after(steps):
        model = Net()
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        result = nn.train(
            model,
            optimizer,
            squared_error,
            lambda step: batches(step) * (poison if step == 2 else 1),
            steps=steps,
        )
        kept = contents(model.hidden, model.norm, optimizer)
        return kept, result.skipped, int(model.dropout.rngs.count[...])

    before, _, draws = state_after(2)
    assert state_after(3) == (before, 1, draws + 1)
    after, skipped, _ = state_after(4)
    assert skipped == 1
    assert after != before


@pytest.mark.parametrize("loss", [lambda x: x**0.5, lambda x: x + np.inf], ids=["gradient", "loss"])
def test_a_step_is_skipped_if_just_one_of_its_loss_and_gradient_is_infinite(loss):
    model = Scalar()
    with pytest.warns(RuntimeWarning, match="2 of 2 steps were not finite"):
        result = nn.train(model, HALVING, lambda model, _: loss(model.value[...]), float, steps=2)
    assert (result.skipped, model.value[...], result.log[-1]["training"]) == (2, 0, {})


def test_infinities_that_a_model_holds_on_purpose_are_no_reason_to_skip():
    model = Scalar([0, 0, -np.inf])

    def loss(model, _):
        return -jax.nn.log_softmax(model.value[...])[0]

    assert nn.train(model, HALVING, loss, float, steps=1).skipped == 0
    np.testing.assert_allclose(model.value[...], [0.25, -0.25, -np.inf])


def test_many_models_of_one_shape_share_a_compilation(caplog):
    run()
    with jax.log_compiles():
        run(seed=1, steps=STEPS + 1)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text


def test_arrays_that_the_caller_holds_stay_valid():
    model, seen = Scalar(), []
    model.value = nnx.Param(start := jnp.zeros(()))
    model.twin = nnx.Param(start)

    def keep(model):
        seen.append(model.value.get_value())
        return 0

    nn.train(model, HALVING, distance, lambda step: 1.0, steps=2, evaluate=keep)
    assert (start, seen) == (0, [0, 0.5, 0.75])


def test_models_that_differ_only_in_a_list_do_not_share_a_step():
    def loss(model, _):
        return distance(model, sum(model.targets))

    for targets in ([1, 1], [1, 2]):
        model = Scalar()
        model.targets = targets
        nn.train(model, HALVING, loss, float, steps=1)
        assert model.value[...] == sum(targets) / 2


def test_a_model_may_record_intermediates():
    def loss(model, target):
        model.target = nnx.Intermediate(target)
        return distance(model, target)

    model = Scalar()
    nn.train(model, HALVING, loss, lambda step: 1.0, steps=2)
    assert model.value[...] == 0.75


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": {"value": 0}}, TypeError, "must be an nnx.Module"),
        ({"model": nnx.Module()}, ValueError, "nothing to learn"),
        ({"batches": iter([1.0])}, TypeError, "a function from a step to its batch"),
        ({"steps": -1}, ValueError, "0 or more"),
        ({"steps": 1e3}, ValueError, "an integer"),
        ({"loss_fn": lambda *_: jnp.ones(3)}, TypeError, "loss is an array of shape (3,)"),
        ({"loss_fn": lambda *_: (1.0, {"loss": 1.0})}, ValueError, "named 'loss'"),
        ({"evaluate": lambda _: {"error": 0.1}}, TypeError, "evaluate must return a scalar"),
    ],
)
def test_mistaken_arguments_are_named(change, error, message):
    arguments = {"model": Scalar(), "loss_fn": distance, "batches": float, "steps": 1} | change
    with pytest.raises(error, match=re.escape(message)):
        nn.train(optimizer=HALVING, **arguments)
