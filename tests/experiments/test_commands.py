import dataclasses
import json
import re

import numpy as np
import pytest

import ctmc_jax as cj
from ctmc_jax._report.table import Table
from experiments import __main__ as command
from experiments import members, specialists
from experiments.config import Experiment
from experiments.data.dataset import predict
from experiments.data.loading import Data, load
from experiments.errors import UsageError
from experiments.members import Member, Recipe
from experiments.report import Report, spread
from experiments.scoring import RULES, Scoreboard
from experiments.store import Store, flatten


@pytest.fixture
def run(archives, data_dir, tmp_path):
    """Runs a command, and gives its tables and its results."""

    def run(line, *flags, archives=archives):
        places = ["--archives", archives, "--data-dir", data_dir, "--run", tmp_path]
        command.main([*line.split(), *flags, *map(str, places)])
        results = json.loads((tmp_path / "results.json").read_text())
        return (tmp_path / "tables.md").read_text(), results["measurements"]

    return run


@pytest.mark.slow
def test_the_specialists_smoke_preset_goes_from_archive_to_table_and_is_not_trained_twice(
    run, tmp_path, monkeypatch, capsys
):
    tables, measured = run("specialists --preset smoke --no-recipe.checkpoints")
    assert f"| ctmc | {measured['ensembles']['4 even']['ctmc'][0]['top1']:.2f} |" in tables
    assert "| the paper | 20 | 32.42 | 35.51 | -3.09 | 8.7 |" in tables
    assert "All 4 specialists of the first seed, with 95% paired bootstrap" in tables
    assert "4 even" in capsys.readouterr().out
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.delattr(members, "train")
    assert run("specialists --preset smoke --no-recipe.checkpoints") == (tables, measured)
    with pytest.raises(SystemExit, match=r"another config \(there, recipe.steps is 2, not 3\)"):
        run("specialists --preset smoke --no-recipe.checkpoints --recipe.steps 3")
    assert (tmp_path / "tables.md").read_text() == tables


@pytest.mark.slow
def test_the_augmentation_smoke_preset_goes_from_archive_to_table(run, trunk):
    tables, measured = run("augmentation --preset smoke --data.trunk", trunk)
    assert "| rule | generals | + random | + hierarchical | + unbalanced |" in tables
    # Corollary 1: with general classifiers alone, CTMC is their mean.
    generals = measured["ensembles"]["generals"]
    assert generals["ctmc"][0] == pytest.approx(generals["m-mean"][0], abs=2e-4)


@pytest.mark.slow
def test_a_member_trains_on_images_streamed_from_the_ilsvrc_archives(
    ilsvrc_archives, data_dir, tmp_path
):
    whole = load(Data("ilsvrc", validation=0.5, size=32), data_dir, ilsvrc_archives)
    # The shapes of the smoke preset, whose programs serve again. Rows 0 and 50 are the same grey.
    few = whole.validation.take(np.r_[:50, 250:300])
    dataset = dataclasses.replace(whole, validation=few, test=few)
    recipe = dataclasses.replace(specialists.SMOKE.recipe, checkpoints=False)
    logits = Member("a", range(30), recipe).logits(dataset, Store(tmp_path, recipe, ""))["test"]
    np.testing.assert_allclose(logits[:50], logits[50:], rtol=1e-4, atol=1e-4, equal_nan=False)
    assert not np.allclose(logits[0], logits[49])


@pytest.fixture
def guessing(monkeypatch):
    """Members that guess, in place of networks that take minutes to compile."""
    rng = np.random.default_rng(0)

    def guess(member, dataset, store, directory):
        members._check_fit(member.recipe, dataset.train.inputs[np.arange(1)].shape[1:])
        return {"test": rng.standard_normal((len(dataset.test), len(member.classes)), np.float32)}

    monkeypatch.setattr(Member, "_train", guess)


@pytest.mark.slow
def test_the_ilsvrc_ring_goes_from_archives_to_table(run, ilsvrc_archives, guessing):
    tables, measured = run(
        "specialists --preset ilsvrc --data.validation 0.5 --rules ctmc", archives=ilsvrc_archives
    )
    growing = [f"{count} uneven" for count in range(6, 10)]
    assert list(measured["ensembles"]) == ["0,2,4,6,8", "1,3,5,7,9", *growing, "10 even"]
    assert "| the paper | 10 | 22.48 | 24.54 | -2.06 | 8.4 |" in tables


@pytest.mark.slow
def test_the_ilsvrc_splits_go_from_archives_to_the_tables_in_the_docs(
    run, ilsvrc_archives, guessing, tmp_path
):
    tables, _ = run(
        "augmentation --preset paper --data.validation 0.5 --rules m-mean", archives=ilsvrc_archives
    )
    assert len(list(tmp_path.glob("seed-0/*.npz"))) == 1 + 3 + 12 + 50
    assert "| animals | animal | 398 | 398 |" in tables
    page = (command._CHECKOUT / "docs" / "ctmc-paper.md").read_text(encoding="utf-8")
    shown = re.findall(r"<!-- augmentation-paper-\w+ -->\n(.+?)\n<!-- end", page, re.DOTALL)
    assert [table in tables for table in shown] == [True]


RING = specialists.Config(
    specialists.HEADS.data,
    Recipe("head", "adamw", 0.01, 0.0, 16, steps=30, checkpoints=False),
    count=6,
    size=3,
    subsets=(tuple(range(6)),),
    rules=("ctmc",),
)


@pytest.mark.slow
def test_weighting_wins_back_what_a_noisy_specialist_costs(blobs, tmp_path):
    config = dataclasses.replace(RING, noisy=(1, 4))
    report = specialists.run(config, blobs, Store(tmp_path, config, ""))
    [sound], [broken] = report.measurements["weighting"].values()
    assert sound["plain"]["top1"] == 0
    assert broken["plain"]["log_loss"] > broken["F1-weighted"]["log_loss"]
    assert broken["plain"]["log_loss"] > broken["fitted"]["log_loss"]
    assert len(report.tables["noise"].rows) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subsets": ((0, 3),)}, "falls into 2 parts"),
        ({"subsets": ((0, 1),)}, "No classifier covers class 4"),
        ({"subsets": ((0, 6),)}, "specialists from 0 to 5"),
        ({"rules": ("median",)}, "Unknown rule 'median'"),
        ({"size": 7}, "A ring needs"),
    ],
)
def test_a_protocol_that_cannot_be_scored_is_refused_before_training(blobs, change, message):
    with pytest.raises(UsageError, match=message):
        specialists.run(dataclasses.replace(RING, **change), blobs, store=None)


def test_an_ensemble_is_scored_without_the_rest_of_the_pool(blobs, tmp_path):
    # Corollary 2: CTMC recovers a general classifier from its restrictions. The odd ones lie.
    general, labels, ring = 2 * blobs.test.inputs, blobs.test.labels, cj.Coverage.ring(6, 3, 6)
    pool = [general[:, domain] * (-9 if k % 2 else 1) for k, domain in enumerate(ring.domains)]
    board = Scoreboard({"even": [0, 2, 4], "all": range(6)}, ["ctmc"])
    board.add_seed(ring, pool, general, labels, Store(tmp_path, RING, ""))
    loss = np.mean(np.log(np.exp(general).sum(axis=1)) - general[np.arange(60), labels])
    assert board.errors("even", "ctmc", "log_loss") == pytest.approx(loss, abs=1e-4)
    assert board.general_errors("log_loss") == pytest.approx(loss, abs=1e-4)
    assert board.errors("all", "ctmc", "log_loss") > loss + 0.1


def test_the_lead_is_over_each_seed_s_best_baseline_and_not_over_a_rival():
    errors = dict.fromkeys(RULES, (50, 50)) | {"ctmc": (30, 31), "cross-entropy": (1, 1)}
    errors |= {"m-mean": (34, 45), "m-prod": (45, 37)}
    seeds = {rule: [{"top1": e, "top5": 0} for e in each] for rule, each in errors.items()}
    board = Scoreboard({"all": [0]}, RULES, {"all": seeds}, seeds["vote"])
    assert board.tables()["top1"].rows[-1][1] == "5.00 ± 1.41"


def test_flags_override_a_preset_s_fields_by_their_types(blobs, tmp_path, monkeypatch):
    seen = []

    def record(config, dataset, store):
        seen.append(config)
        return Report({}, {})

    monkeypatch.setitem(command.EXPERIMENTS, "record", Experiment(record, {"ring": RING}))
    monkeypatch.setattr(command, "load", lambda *arguments: blobs)
    line = "record --recipe.learning-rate 1e-3 --subsets 0,2,4 1,3,5 --recipe.checkpoints --rules"
    command.main([*line.split(), "--run", str(tmp_path)])
    recipe = dataclasses.replace(RING.recipe, learning_rate=0.001, checkpoints=True)
    subsets = ((0, 2, 4), (1, 3, 5))
    assert seen == [dataclasses.replace(RING, recipe=recipe, subsets=subsets, rules=())]
    with pytest.raises(SystemExit, match="batch_size is 0, but must be positive"):
        command.main(["record", "--recipe.batch-size", "0"])


def test_a_folder_of_other_data_or_of_other_files_is_refused(tmp_path):
    Store(tmp_path / "run", RING, "one digest")
    with pytest.raises(UsageError, match=r"data\.digest is one digest, not another"):
        Store(tmp_path / "run", RING, "another")
    with pytest.raises(UsageError, match="neither a run nor an empty folder"):
        Store(tmp_path, RING, "one digest")


def test_members_are_taken_only_from_a_run_that_trained_them_alike(blobs, tmp_path, monkeypatch):
    member, first = Member("seed-0/a", range(3), RING.recipe), Store(tmp_path / "1", RING, "")
    expected = member.logits(blobs, first)["test"]
    monkeypatch.delattr(members, "train")
    second = Store(tmp_path / "2", dataclasses.replace(RING, seeds=2), "")
    second.adopt(first.folder)
    np.testing.assert_allclose(predict(member.network(blobs, second), blobs.test), expected)
    with pytest.raises(UsageError, match="differ in their size"):
        Store(tmp_path / "3", dataclasses.replace(RING, size=4), "").adopt(first.folder)


def test_another_config_is_refused_before_any_data_is_read(tmp_path, monkeypatch):
    Store(tmp_path, specialists.HEADS, "")
    monkeypatch.delattr(command, "load")
    with pytest.raises(SystemExit, match=r"another config \(there, data.size is 128, not 64\)"):
        command.main(["specialists", "--data.size", "64", "--run", str(tmp_path)])


def test_a_damaged_file_in_a_run_is_named(tmp_path):
    store = Store(tmp_path, RING, "")
    (tmp_path / "member.npz").write_bytes(b"PK")
    with pytest.raises(UsageError, match=r"member\.npz is not a .* Delete that file"):
        store.keep("member", compute=None)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UsageError, match=r"config\.json is not a .* Choose another folder"):
        Store(tmp_path, RING, "")


def test_an_infinite_loss_is_stored_as_valid_json(tmp_path):
    Report({}, {"log_loss": [np.inf, 0.5]}).save(tmp_path, Store(tmp_path, RING, ""))
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["measurements"] == {"log_loss": ["Infinity", 0.5]}


def test_publishing_replaces_only_the_marked_table(tmp_path):
    page = tmp_path / "docs" / "page.md"
    page.parent.mkdir()
    other = "<!-- other-errors -->\nkept\n<!-- end -->\n"
    page.write_text(f"Before\n<!-- mine-errors -->\nstale\n<!-- end -->\n{other}")
    table = Table("Errors", ["rule", "error"], [["ctmc", spread([1, 2, 3], 1)]])
    Report({"errors": table}, {}).publish("mine", Store(tmp_path / "run", RING, ""), tmp_path)
    assert page.read_text() == (
        "Before\n<!-- mine-errors -->\n**Errors**\n\n| rule | error |\n| --- | --: |\n"
        f"| ctmc | 2.0 ± 1.0 |\n\n<!-- end -->\n{other}"
    )
    assert (tmp_path / "experiments" / "results" / "mine.json").exists()


def test_committed_results_come_from_today_s_presets():
    paths = sorted((command._CHECKOUT / "experiments" / "results").glob("*.json"))
    assert paths
    for path in paths:
        name, _, preset = path.stem.partition("-")
        config = json.loads(path.read_text())["config"]
        assert config == flatten(command.EXPERIMENTS[name].presets[preset]), path.name
