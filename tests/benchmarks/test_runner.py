import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import display, headline, results, workloads
from benchmarks.results import Measurement, Result
from benchmarks.runner import measure
from benchmarks.suite import OURS, Case, Contender, Unavailable
from ctmc_jax import Table

ROOT = Path(__file__).parents[2]


def squares(name, *contenders, size=1):
    def inputs(scale):
        return workloads.gaussian((100, 1000), scale)

    return Case(name, inputs, contenders, np.square, 4, size=size, repeats=3)


def use(monkeypatch, *cases):
    group = display.swept("toy", lambda quick: cases, "size", "Squares")
    monkeypatch.setattr(command, "GROUPS", [group])


@pytest.mark.slow
def test_a_run_goes_from_a_workload_to_a_file_to_the_manual(tmp_path, capsys):
    path = tmp_path / "results.json"
    command.main(["dense/4", "--quick", "--results", str(path)])
    result = results.load(path)["dense"]["4"]
    assert {*result.contenders, *result.absent} >= {OURS, "dense LU", "lineax", "PyTorch"}
    assert (result.get(OURS, 3).error.wrong, result.get(OURS, 30).error.wrong) == (0, 0)
    assert result.get("dense LU", 30).error.wrong > 0
    assert result.environment["versions"]["numpy"] == np.__version__
    assert str(ROOT) not in path.read_text()
    assert "dense LU" in capsys.readouterr().out

    page = tmp_path / "docs" / "page.md"
    page.parent.mkdir()
    page.with_name("plots.md").write_text("![](figures/benchmarks-dense.png)")
    page.write_text("Above\n<!-- benchmarks-headline-dense -->\nstale\n<!-- end -->\nBelow\n")
    command.main(["--publish", "--results", str(path)], checkout=tmp_path)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Above\n") and text.endswith("<!-- end -->\nBelow\n")
    assert f"| 4 | {display.duration(result.seconds(OURS))} |" in text and "stale" not in text
    assert (tmp_path / "docs" / "figures" / "benchmarks-dense.png").exists()


def test_a_filtered_rerun_replaces_its_own_cases_alone(tmp_path, monkeypatch):
    path, ours = tmp_path / "results.json", Contender(OURS, np.square, "host")
    use(monkeypatch, squares("a", ours), squares("b", ours))
    command.main(["--results", str(path)])
    before = results.load(path)["toy"]
    use(monkeypatch, squares("a", ours, size=2), squares("b", ours, size=2))
    command.main(["toy/b", "--results", str(path)])
    after = results.load(path)["toy"]
    assert (after["a"], after["b"].size) == (before["a"], 2)


@pytest.mark.parametrize("function", [np.abs, np.linalg.inv], ids=["wrong", "broken"])
def test_only_a_checked_contender_fails_the_run(function, tmp_path, monkeypatch):
    peer = Contender("peer", function, "host")
    use(monkeypatch, squares("a", peer, dataclasses.replace(peer, name=OURS, answer="checked")))
    with pytest.raises(SystemExit, match=f"Wrong or broken: {OURS} on toy/a.$"):
        command.main(["--results", str(tmp_path / "results.json")])
    assert results.load(tmp_path / "results.json")["toy"]["a"].failures == [OURS]


def test_a_contender_that_cannot_run_is_listed_with_the_reason():
    def refuse(inputs):
        raise Unavailable("too wide")

    missing = Contender("far", np.square, requires="not_a_module")
    result = measure(squares("a", missing, Contender("fussy", refuse, answer="checked")), {})
    assert not result.failures
    listed = [row[1] for row in display.speeds("", [result]).rows]
    assert listed == ["far (missing: not_a_module is not installed)", "fussy (too wide)"]


@pytest.mark.parametrize("runtime", ["jax", "host", "torch"])
def test_peak_memory_counts_the_input_and_the_output(runtime):
    if runtime == "torch":
        pytest.importorskip("torch")
    result = measure(squares("a", Contender("few", lambda x: x * x, runtime, rows=50)), {})
    [measured] = result.measurements
    assert (measured.rows, measured.data_bytes, len(measured.timings)) == (50, 400_000, 3)
    assert measured.peak_bytes == pytest.approx(400_000, rel=0.02)


def test_a_gradient_is_checked_too():
    result = measure(squares("a", Contender(OURS, lambda x: jnp.abs(x) ** 3, gradient=True)), {})
    assert result.get(OURS, gradient=True).error.wrong == 4


def test_the_headline_divides_medians_and_leaves_yardsticks_out_of_the_peers():
    timings = {
        OURS: [2, 2, 50],
        "m-mean": [1],
        "copy": [0.5],
        "dense LU": [5000],
        "reduced LU": [6],
    }
    measured = [
        Measurement(name, 3, False, 1, each, 0, 0, 0, None) for name, each in timings.items()
    ]
    result = Result("cifar", 0, measured, {}, [], {})
    lines = dict(headline.tables({"workloads": {"cifar": result}})["headline"].rows)
    assert lines["Speed-up over dense LU"] == "2,500×"
    assert lines["Speed-up over the fastest peer"] == "3.00× (reduced LU)"
    assert lines["Time, relative to a plain m-mean"] == "2.00×"
    assert lines["Slowdown with very confident logits"] == display.NOTHING

    measured[-1] = dataclasses.replace(measured[-1], error=results.Error(1, 1, 0, 0.1, 0.1))
    lines = dict(headline.tables({"workloads": {"cifar": result}})["headline"].rows)
    assert lines["Speed-up over the fastest peer"] == "3.00× (reduced LU, out of tolerance)"


def test_a_wide_table_is_printed_in_100_columns_with_every_word_whole(capsys):
    peers = [f"contender{index}" for index in range(14)]
    times = [f"{index + 1000} ns ± 2%" for index in range(14)]
    for part in display.fitted(Table("Wide", ["rows", *peers], [["65,536", *times]])):
        part.show()
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert set(printed.split()) >= {"65,536", *peers, *" ".join(times).split()}


@pytest.mark.parametrize(
    ("domains", "arguments", "message"),
    [
        ([[0, 1], [2, 3]], [], "falls into 2 parts"),
        ({"a": 1}, [], "must list each classifier's classes"),
        ([[0, 1]], ["--batch", "0"], "--batch is 0"),
        ([[0, 1]], ["dense"], "No case matches 'dense'"),
    ],
)
def test_a_bad_request_is_refused(domains, arguments, message, tmp_path, capsys):
    path = tmp_path / "coverage.json"
    path.write_text(json.dumps(domains))
    with pytest.raises(SystemExit):
        command.main(["--coverage", str(path), *arguments])
    assert message in capsys.readouterr().err


def test_a_users_coverage_takes_the_place_of_the_other_cases(tmp_path, capsys):
    path = tmp_path / "coverage.json"
    path.write_text('[["cat", "dog"], ["dog", "owl"]]')
    command.main(["--coverage", str(path), "--batch", "7", "--list"])
    assert capsys.readouterr().out == "own/2x3x7\n"
