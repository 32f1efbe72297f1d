"""Training one classifier on its own classes, and keeping its weights and logits."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ctmc_jax._base.storage import Format
from ctmc_jax.nn import train
from experiments.data.augment import crop_and_flip
from experiments.data.dataset import Dataset, Split, batches, predict
from experiments.errors import UsageError, require
from experiments.networks.cifar_resnet import CifarResNet
from experiments.networks.inception_resnet import InceptionResNetV2
from experiments.networks.layers import Layers
from experiments.networks.lenet import LeNet
from experiments.networks.preact_resnet import PreActResNet
from experiments.networks.small import ConvNet, Head, SlimNet
from experiments.store import Store

_WEIGHTS = Format("ctmc_jax member weights", 1)

_IMAGE_NETWORKS: dict[str, Callable[[int, Layers], nnx.Module]] = {
    "convnet": ConvNet,
    "slimnet": SlimNet,
    "resnet20": functools.partial(CifarResNet, depth=20),
    "resnet56": functools.partial(CifarResNet, depth=56),
    "preact-resnet101": PreActResNet,
    "inception-resnet-v2": InceptionResNetV2,
    "lenet-a": LeNet,
    "lenet-b": functools.partial(LeNet, norm=True),
    "lenet-c": functools.partial(LeNet, depth=2),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a classifier is trained.

    Attributes:
        network: `head` needs a trunk's features, and the others images.
        optimizer: `sgd` and `nesterov` have momentum 0.9; `rmsprop` has decay 0.9 and epsilon 1.
            `muon` orthogonalises the steps of convolutions, and leaves the rest to Adam.
        learning_rate: The peak learning rate.
        weight_decay: On every parameter, but under `muon` on convolutions alone. It is added to
            the gradient, except under `adamw` and `muon`.
        batch_size: Rows a step.
        steps: The length of training, if epochs is 0.
        epochs: The length of training in passes over the classifier's own rows.
        decay_every: Divide the rate by 10 after each this many steps. With 0 it rises for a fifth
            of the run instead, and then falls to zero.
        crop: Train on random windows of this side, mirrored half the time; 0 does neither.
        pad: Pixels reflected at each edge before cropping.
        precision: `auto` computes in bfloat16 on an accelerator and in float32 on a CPU.
        checkpoints: Whether a killed run resumes inside a member, or at that member's start.
    """

    network: Literal[
        "head",
        "convnet",
        "slimnet",
        "resnet20",
        "resnet56",
        "preact-resnet101",
        "inception-resnet-v2",
        "lenet-a",
        "lenet-b",
        "lenet-c",
    ]
    optimizer: Literal["sgd", "nesterov", "rmsprop", "adamw", "muon"]
    learning_rate: float
    weight_decay: float
    batch_size: int
    steps: int = 0
    epochs: float = 0.0
    decay_every: int = 0
    crop: int = 0
    pad: int = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    checkpoints: bool = True

    def __post_init__(self) -> None:
        for name in ("learning_rate", "batch_size"):
            require(self, name, 0 < getattr(self, name) < math.inf, "positive")
        for name in ("weight_decay", "steps", "epochs", "decay_every", "crop", "pad"):
            require(self, name, 0 <= getattr(self, name) < math.inf, "0 or more")
        if bool(self.steps) == bool(self.epochs):
            raise UsageError(
                f"steps is {self.steps} and epochs is {self.epochs}. Set one, and the other to 0."
            )

    def num_steps(self, rows: int) -> int:
        """The length of training on that many rows."""
        return self.steps or math.ceil(self.epochs * rows / self.batch_size)


@dataclasses.dataclass(frozen=True)
class Member:
    """One classifier of a run.

    Attributes:
        name: Its place in the store, such as `seed-0/general`. Its random numbers follow from it.
        classes: Its domain, in the order of its outputs.
        recipe: How it is trained.
        start: A member of the same network from which all but the last layer starts.
        whole: Whether the last layer starts from there too, which needs all its classes there.
    """

    name: str
    classes: Sequence[Any]
    recipe: Recipe
    start: "Member | None" = None
    whole: bool = False

    def logits(self, dataset: Dataset, store: Store) -> dict[str, np.ndarray]:
        """Its logits on every `validation` and `test` row. It is trained first if need be."""
        return {name: z for name, z in self.outputs(dataset, store).items() if name != "curve"}

    def outputs(self, dataset: Dataset, store: Store) -> dict[str, np.ndarray]:
        """Its logits, and its learning `curve` if its recipe has checkpoints.

        The curve has a row for each report after the first: the step, the mean training loss since
        the report before, and the error in percent on the validation rows of its own classes.
        """
        if self.start:
            self.start.outputs(dataset, store)
        return store.keep(self.name, functools.partial(self._train, dataset, store))

    def network(self, dataset: Dataset, store: Store) -> Any:
        """The trained network, in training mode. It is trained first if need be."""
        self.logits(dataset, store)
        network = self._untrained(dataset)
        weights = _WEIGHTS.load_arrays(store.folder / self.name / "weights.npz")
        for name, variable in _variables(network).items():
            variable[...] = jnp.asarray(weights[name])
        return network

    @property
    def _seed(self) -> int:
        return zlib.crc32(self.name.encode())

    def _untrained(self, dataset: Dataset) -> Any:
        recipe, shape = self.recipe, dataset.train.inputs[np.arange(1)].shape[1:]
        _check_fit(recipe, shape)
        half = recipe.precision == "bfloat16" or (
            recipe.precision == "auto" and jax.default_backend() != "cpu"
        )
        layers = Layers(nnx.Rngs(self._seed), jnp.bfloat16 if half else jnp.float32)
        if recipe.network == "head":
            return Head(len(self.classes), layers, shape[0])
        return _IMAGE_NETWORKS[recipe.network](len(self.classes), layers)

    def _train(self, dataset: Dataset, store: Store, directory: Path) -> dict[str, np.ndarray]:
        recipe, network = self.recipe, self._untrained(dataset)
        if self.start:
            last_layer, network = network.fc, self.start.network(dataset, store)
            if self.whole:
                own = np.array([self.start.classes.index(each) for each in self.classes])
                last_layer.kernel[...] = network.fc.kernel[...][:, own]
                last_layer.bias[...] = network.fc.bias[...][own]
            network.fc = last_layer
        rows = dataset.train.restrict(self.classes)
        steps = recipe.num_steps(len(rows))
        evaluate = functools.partial(_evaluate, dataset.validation.restrict(self.classes))
        run = train(
            network,
            optimizer(recipe, steps),
            _loss(recipe.pad, recipe.crop),
            batches(rows, recipe.batch_size, self._seed),
            steps=steps,
            evaluate=evaluate if recipe.checkpoints else None,
            directory=directory if recipe.checkpoints else None,
        )
        weights = {name: variable[...] for name, variable in _variables(network).items()}
        _WEIGHTS.save_arrays(directory / "weights.npz", weights)
        outputs = {name: predict(network, dataset.splits[name]) for name in ("validation", "test")}
        return outputs | ({"curve": _curve(run.log[1:])} if recipe.checkpoints else {})


def schedule(recipe: Recipe, steps: int) -> optax.Schedule:
    """The learning rate at each step of a run of that length."""
    peak, rise = recipe.learning_rate, steps // 5
    if recipe.decay_every:
        return optax.exponential_decay(peak, recipe.decay_every, 0.1, staircase=True)
    legs = [optax.linear_schedule(0, peak, rise), optax.linear_schedule(peak, 0, steps - rise)]
    return optax.join_schedules(legs, [rise])


# This and the loss are cached because runs share a compilation only if they share these objects.
@functools.cache
def optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    """The recipe's optimiser, for a run of that length."""
    rate = schedule(recipe, steps)
    if recipe.optimizer == "adamw":
        return optax.adamw(rate, weight_decay=recipe.weight_decay)
    if recipe.optimizer == "muon":
        return optax.contrib.muon(
            rate,
            ns_steps=3,
            beta=0.9,
            weight_decay=recipe.weight_decay,
            muon_weight_dimension_numbers=_convolutions,
        )
    if recipe.optimizer == "rmsprop":
        descent = optax.rmsprop(rate, decay=0.9, eps=1.0)
    else:
        descent = optax.sgd(rate, momentum=0.9, nesterov=recipe.optimizer == "nesterov")
    return optax.chain(optax.add_decayed_weights(recipe.weight_decay), descent)


def _convolutions(parameters: Any) -> Any:
    """Marks each convolution's kernel as a matrix from its windows to its channels."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return jax.tree.map(lambda each: matrix if each.ndim == 4 else None, parameters)


@functools.cache
def _loss(pad: int, crop: int) -> Callable[[Any, dict[str, Any]], jax.Array]:
    def loss(network: Any, batch: dict[str, Any]) -> jax.Array:
        inputs = batch["inputs"]
        if crop:
            inputs = crop_and_flip(jax.random.key(batch["seed"]), inputs, pad=pad, crop=crop)
        return _cross_entropy(network(inputs), batch["labels"])

    return loss


def _check_fit(recipe: Recipe, shape: tuple[int, ...]) -> None:
    """Refuses a recipe that cannot take inputs of that shape."""
    if len(shape) == 1:
        require(recipe, "network", recipe.network == "head", "'head' when there is a trunk")
        require(recipe, "crop", not recipe.crop, "0 when there is a trunk")
        return
    require(recipe, "network", recipe.network != "head", "another when there is no trunk")
    largest = shape[0] + 2 * recipe.pad
    require(recipe, "crop", recipe.crop <= largest, f"at most {largest}, the padded image's side")
    family = "lenet" if recipe.network.startswith("lenet") else recipe.network
    for side in (shape[0], recipe.crop or shape[0]):
        fits = {
            "convnet": side % 16 == 0,
            "slimnet": side % 8 == 0,
            "inception-resnet-v2": side >= 75,
            "lenet": (side, shape[-1]) == (28, 1),
        }
        images = f"images of {side} × {side} × {shape[-1]}"
        require(recipe, "network", fits.get(family, True), f"another for {images}")


def _evaluate(split: Split, network: nnx.Module) -> tuple[jax.Array, dict[str, float]]:
    logits = predict(network, split)
    error = float(np.mean(logits.argmax(axis=1) != split.labels))
    return _cross_entropy(logits, split.labels), {"error": error}


def _curve(log: Sequence[dict[str, Any]]) -> np.ndarray:
    return np.array(
        [
            (each["step"], each["training"].get("loss", np.nan), 100 * each["validation"]["error"])
            for each in log
        ]
    )


@jax.jit
def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def _variables(network: nnx.Module) -> dict[str, nnx.Variable]:
    learnt = nnx.to_flat_state(nnx.state(network, nnx.Any(nnx.Param, nnx.BatchStat)))
    return {".".join(map(str, path)): variable for path, variable in learnt}
