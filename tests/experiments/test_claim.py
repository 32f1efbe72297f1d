import dataclasses
import json
import threading

import numpy as np
import pytest

from experiments import __main__ as command
from experiments import claim, claim_report, members, scoring, tuning
from experiments.claim_report import Entry
from experiments.errors import UsageError
from experiments.members import Recipe
from experiments.store import Store

# Each specialist knows half of the six classes, and trains for as many epochs as a general network.
RING = claim.Config(
    claim.SMOKE.data,
    Recipe("head", "adamw", 0.03, 0.0, 30, epochs=1.0),
    count=6,
    size=3,
    subsets=((0, 2, 4), (0, 2, 3, 4)),
    warm_epochs=0.5,
    steps=1,
    learning_rates=(1e-12, 0.03),
    rules=("m-mean",),
)


@pytest.mark.slow
def test_the_controls_cost_what_they_say_and_are_not_trained_twice(blobs, tmp_path, monkeypatch):
    report = claim.run(RING, blobs, Store(tmp_path, RING, ""))
    found = report.measurements
    assert [x["cost"] for x in found["rules"]["ctmc"].values()] == [1.5, 2]
    assert [x["cost"] for x in found["means"]] == [1, 2]
    assert [x[4]["cost"] for x in found["controls"].values()] == [2, 3, 3, 3]
    assert found["rescaled"]["cost"] == 0.5
    assert found["generals"][0] == found["means"][0] != found["generals"][1]
    assert [curve[-1][0] for curve in found["curves"]["general networks"]] == [4, 4]
    # Heads have no batch norm, so steps at a rate of 0 leave them as they were.
    unmoved, plain = found["controls"][claim_report.NORMS][4], found["rules"]["ctmc"][4]
    assert unmoved["log_loss"] == pytest.approx(plain["log_loss"], abs=2e-4)
    assert [row[1] for row in report.tables["contrasts"].rows[5:]] == [
        *("the mean of 2 general networks", "that network", "the mean of 2 general networks"),
        *(claim_report.ALONE, claim_report.NORMS),
    ]

    monkeypatch.delattr(members, "train")
    monkeypatch.delattr(tuning.nn, "train")
    assert claim.run(RING, blobs, Store(tmp_path, RING, "")).tables == report.tables


@pytest.mark.slow
def test_at_equal_steps_one_general_network_has_a_specialists_epochs(blobs, tmp_path):
    recipe = dataclasses.replace(RING.recipe, epochs=0.0, steps=3)
    config = dataclasses.replace(RING, recipe=recipe, learning_rates=())
    report = claim.run(config, blobs, Store(tmp_path, config, ""))
    found = report.measurements
    assert [x["cost"] for x in found["rules"]["ctmc"].values()] == [3, 4]
    assert [x["cost"] for x in (found["rescaled"], *found["means"])] == [2, 1, 2]
    assert {curve[-1][0] for curves in found["curves"].values() for curve in curves} == {3}
    assert list(report.tables) == ["paper", "gains", "rules", "controls"]


@pytest.mark.slow
def test_the_smoke_preset_goes_from_archive_to_table(archives, data_dir, trunk, tmp_path):
    places = ["--archives", archives, "--data-dir", data_dir, "--run", tmp_path]
    command.main(["claim", "--preset", "smoke", "--data.trunk", trunk, *map(str, places)])
    found = json.loads((tmp_path / "results.json").read_text())["measurements"]
    tables = (tmp_path / "tables.md").read_text()
    assert "| the paper | 20 | 32.42 | 35.51 | -3.09 | 8.7 |" in tables
    assert f"| ctmc | {found['rules']['ctmc']['2']['top1']:.2f} |" in tables
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_difference_has_the_interval_of_paired_proportions():
    # Of 10,000 images, only the first is wrong on 300, only the second on 100, and both on 4,000.
    first, second = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [300, 100, 4000, 5600], axis=1) == 1
    wald = 1.96 * np.sqrt(300 + 100 - (300 - 100) ** 2 / 10_000) / 100
    assert Entry(1, first, {}).minus(Entry(1, second, {})) == pytest.approx((2, wald), rel=1e-3)


def test_each_rule_is_paired_with_the_average_general_network_and_with_the_chain():
    def entry(*wrong):
        return Entry(1, np.array(wrong), {"top1": 25 * sum(wrong), "top5": 0, "log_loss": 0})

    generals = [entry(1, 1, 0, 0), entry(1, 1, 1, 1)]
    rules = {"ctmc": {4: entry(1, 0, 0, 0)}, "vote": {4: entry(1, 1, 1, 1)}}
    curves = {"specialists": [np.ones((1, 3))]}
    found = claim_report.Findings(rules, generals, generals, generals[0], {}, {}, curves)
    tables = claim_report.report(found, "mnist").tables
    # By image, the chain is 0, 100, 50 and 50 points ahead: 1.96 √(5000 / 3) / √4 = 40.01.
    assert tables["gains"].rows == [
        ["ctmc", "25.00 (-50.00 ± 40.01)"],
        ["vote", "100.00 (+25.00 ± 28.29)"],
    ]
    assert tables["rules"].rows == [["ctmc", "25.00"], ["vote", "100.00 (+75.00 ± 49.00)"]]


def test_two_runners_of_one_folder_compute_each_thing_once(tmp_path):
    first, second, seen = Store(tmp_path, RING, ""), Store(tmp_path, RING, ""), []
    waiter = threading.Thread(target=lambda: seen.append(second.keep("seed-0/a", None)["x"]))

    def compute(_):
        seen.extend(second.is_busy(name) for name in ("seed-0/a", "seed-0/b"))
        waiter.start()
        return {"x": 7}

    first.keep("seed-0/a", compute)
    waiter.join()
    assert seen == [True, False, 7]
    assert not second.is_busy("seed-0/a")


def test_scoring_resumes_with_the_rules_that_it_lacks(blobs, tmp_path, monkeypatch):
    ring, general = claim.specialists.ring(RING.start, 6), blobs.test.inputs
    pool, measure, asked = [general[:, domain] for domain in ring.domains], scoring.measure, []

    def score(*rules):
        board = scoring.Scoreboard({"all": range(6)}, rules)
        board.add_seed(ring, pool, general, blobs.test.labels, Store(tmp_path, RING, ""))
        return board.scores["all"]

    before = score("ctmc")
    monkeypatch.setattr(scoring, "measure", lambda *a, **k: asked.append(a[3]) or measure(*a, **k))
    assert score("ctmc", "trace")["ctmc"] == before["ctmc"]
    assert asked == ["mean", "trace"]  # The first is the general classifier.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subsets": ((0, 2, 4), (1, 3, 5))}, "of different sizes"),
        ({"learning_rates": (0.0,)}, "one or more positive"),
        ({"warm_epochs": 0.0}, "must be positive"),
        ({"rules": ("median",)}, "Unknown rule"),
    ],
)
def test_a_mistaken_protocol_is_refused(change, message):
    with pytest.raises(UsageError, match=message):
        dataclasses.replace(RING, **change)
