import json

import jax
import numpy as np
import pytest
import scipy.stats
from flax import nnx
from sklearn.metrics import f1_score

import ctmc_jax as cj
from experiments import __main__ as command
from experiments import members, swe
from experiments.data.loading import load
from experiments.networks.layers import Layers
from experiments.networks.lenet import LeNet


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.* steps were not finite")
def test_the_smoke_preset_goes_from_archive_to_table_and_is_not_trained_twice(
    archives, data_dir, tmp_path, monkeypatch
):
    # So briefly trained that the members disagree.
    line = ["swe", "--preset", "smoke", "--networks", "lenet-b", "--steps", "3", "--bad-steps", "3"]
    line += map(str, ["--archives", archives, "--data-dir", data_dir, "--run", tmp_path])
    command.main(line)
    tables = (tmp_path / "tables.md").read_text()
    measured = json.loads((tmp_path / "results.json").read_text())["measurements"]
    sound = measured["lenet-b, all sound"]
    assert f"| {np.mean(sound['SWE']):.5f} |" in tables
    assert "| 0.98578 | 0.98601 |" in tables
    assert "| lenet-b | one stopped early |" in tables

    dataset = load(swe.SMOKE.data, data_dir, archives)

    def f1(split, scores):
        return f1_score(dataset.splits[split].labels, scores.argmax(axis=1), average="macro")

    pools = [
        [dict(np.load(tmp_path / f"lenet-b/repeat-{repeat}/member-{k}.npz")) for k in range(3)]
        for repeat in range(2)
    ]
    assert len({logits["test"].tobytes() for pool in pools for logits in pool}) == 6
    for repeat, pool in enumerate(pools):
        probs = np.array([scipy.special.softmax(logits["test"], axis=1) for logits in pool])
        weights = [f1("validation", logits["validation"]) for logits in pool]
        expected = {
            "vote": np.eye(10)[probs.argmax(axis=2)].sum(axis=0),
            "mean": probs.mean(axis=0),
            "SWE": np.tensordot(weights, probs, 1),
        }
        fitted = cj.fit(
            cj.Coverage([range(10)] * 3),
            dataset.validation.labels,
            logits=[logits["validation"] for logits in pool],
            rule="mean",
            regularisation=1,
        )
        tempered = [
            scipy.special.softmax(logits["test"] / temperature, axis=1)
            for logits, temperature in zip(pool, np.asarray(fitted.temperature), strict=True)
        ]
        expected["fitted"] = np.tensordot(fitted.weights, tempered, 1)
        early = np.load(tmp_path / f"lenet-b/repeat-{repeat}/early.npz")["test"]
        with_early = probs[:-1].sum(axis=0) + scipy.special.softmax(early, axis=1)
        spoilt = measured["lenet-b, one stopped early"]["mean"][repeat]
        assert spoilt == pytest.approx(f1("test", with_early), abs=2e-6)
        for name, scores in expected.items():
            assert sound[name][repeat] == pytest.approx(f1("test", scores), abs=2e-6)
    assert sound["SWE"] != sound["mean"]

    monkeypatch.delattr(members, "train")
    command.main(line)
    assert (tmp_path / "tables.md").read_text() == tables


@pytest.mark.parametrize(
    "flag", ["--batch-size 0", "--bad-steps 9999", "--data.name cifar100", "--data.trunk x"]
)
def test_a_bad_setting_is_refused_before_any_data_is_read(flag, monkeypatch):
    monkeypatch.delattr(command, "load")
    with pytest.raises(SystemExit, match=f"is '?{flag.split()[1]}'?, but must be"):
        command.main(["swe", *flag.split()])


def test_wins_and_intervals_are_paired():
    mean = np.array([0.5, 0.9, 0.7, 0.6])
    weighted = mean + np.array([-1, 0, 2, 3]) * 1e-5
    f1 = {"last": mean, "vote": weighted, "mean": mean, "SWE": weighted, "fitted": mean}
    tables = swe.tables({("lenet-a", "all sound"): f1})
    assert tables["wins"].rows == [["lenet-a", "0 / 4 / 0", "1 / 1 / 2", "9 / 3 / 18"]]
    low, high = scipy.stats.ttest_rel(1e5 * weighted, 1e5 * mean).confidence_interval()
    assert tables["gains"].rows[0][2::2] == [f"+1.0 ({low:+.1f}, {high:+.1f})", "+10"]


def test_a_mislabelled_member_is_wrong_on_half_the_digits():
    answers = swe.mislabel({"test": np.eye(10)})["test"].argmax(axis=1)
    assert answers.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 5]


@pytest.mark.parametrize(("depth", "norm"), [(1, False), (1, True), (2, False)])
def test_a_lenet_is_the_paper_s_layers_in_order(depth, norm):
    rng = np.random.default_rng(0)
    graph, state = nnx.split(
        nnx.eval_shape(lambda: LeNet(10, Layers(nnx.Rngs(0)), depth=depth, norm=norm))
    )
    state = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype("f4"), state)

    @jax.jit
    def both(state, pixels):
        network = nnx.merge(graph, state, copy=True)
        layers = (layer for layer in network.features.layers if isinstance(layer, nnx.Module))
        maps = pixels / 255
        for _ in range(3):
            for _ in range(depth):
                linear = next(layers).linear
                kernel = linear.kernel[...].reshape(3, 3, maps.shape[-1], -1)
                maps = linear.bias[...] + jax.lax.conv_general_dilated(
                    maps, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
                )
                maps = nnx.relu(next(layers)(maps) if norm else maps)
            maps = nnx.max_pool(maps, (2, 2), (2, 2))
        return network(pixels), network.fc(maps.reshape(len(maps), -1))

    ours, expected = both(state, rng.integers(256, size=(2, 28, 28, 1), dtype=np.uint8))
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-3)
