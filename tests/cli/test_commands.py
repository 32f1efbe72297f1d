"""The commands, from files to files. One coverage and one chunk shape serve nearly every test."""

import csv
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

import ctmc_jax as cj
from ctmc_jax._cli import main, outputs

ROWS = 40
PAPER = np.array([7, 1, 2, 2]) / 12
CLASSES = ["cat", "dog", "fox", "owl"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(outputs, "_CHUNK_CELLS", 6 * ROWS)
    monkeypatch.setenv("COLUMNS", "120")


def run(command):
    """The message with which the command failed, or `None`."""
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(command))
    return stop.value.code or None


def write(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def load(name="out.csv", separator=","):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=separator))


def numbers(rows, columns=CLASSES):
    return np.array([[row[column] for column in columns] for row in rows], float)


def write_paper(ids=range(ROWS)):
    """The paper's example in every row."""
    write("a.csv", ["id", *CLASSES[:3]], [[i, 0.7, 0.1, 0.2] for i in ids])
    write("b.csv", ["id", *CLASSES[1:]], [[i, 0.2, 0.4, 0.4] for i in ids])


def write_validation():
    """Two views of one distribution, of which b.csv's logits are ten times too large."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(ROWS, 4))
    labels = np.array(CLASSES)[(logits + rng.gumbel(size=logits.shape)).argmax(1)]
    write("a.csv", ["id", *CLASSES[:3]], [[i, *z[:3]] for i, z in enumerate(logits)])
    write("b.csv", ["id", *CLASSES[1:]], [[i, *10 * z[1:]] for i, z in enumerate(logits)][::-1])
    write("y.csv", ["id", "label"], [[i, labels[i]] for i in rng.permutation(ROWS)])
    return logits, labels


def write_fit(name, weights, temperature):
    cj.Fit(cj.Coverage([CLASSES[:3], CLASSES[1:]]), "mean", weights, temperature, 1, 0.0, 0.0).save(
        name
    )


def test_a_table_and_an_archive_give_the_answer_of_the_paper():
    write_paper()
    logits = np.tile(np.log([0.4, 0.2, 0.4]) + 5, (ROWS, 1))
    np.savez("b.npz", classes=["owl", "dog", "fox"], logits=logits, id=np.arange(ROWS))
    assert run("combine a.csv b.npz -o out.csv") is None
    rows = load()
    assert list(rows[0]) == ["id", "prediction", "status", *CLASSES]
    assert [tuple(row.values())[:3] for row in rows] == [(str(i), "cat", "OK") for i in range(ROWS)]
    np.testing.assert_allclose(numbers(rows), np.tile(PAPER, (ROWS, 1)), rtol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        "a.csv b.csv --logits b.csv --weights 3,1",
        "--logits b.csv a.csv b.csv --weights 3,1",
        "--weights 0.75,0.25 a.csv --logits b.csv",
        "--logits=./b.csv a.csv --weights 1,3",
    ],
)
def test_weights_follow_the_order_in_which_the_files_are_named(arguments):
    write_paper()
    write("b.csv", ["id", *CLASSES[1:]], [[i, *np.log([0.2, 0.4, 0.4])] for i in range(ROWS)])
    assert run(f"combine {arguments} --rule mean -o out.csv") is None
    expected = np.average([[0.7, 0.1, 0.2, 0], [0, 0.2, 0.4, 0.4]], axis=0, weights=[3, 1])
    np.testing.assert_allclose(numbers(load()), np.tile(expected, (ROWS, 1)), rtol=1e-5)


def test_headers_in_another_case_remarks_and_r_s_missing_values_give_the_answer_of_the_paper():
    rows = [[i + 1, i, 0.7, 0.1, 0.2, "NA" if i else "checked"] for i in range(ROWS)]
    write("a.csv", ["", "id", "CAT", "DOG", "FOX", "remarks"], rows)
    write("b.csv", ["id", *CLASSES[1:]], [[i, 0.2, 0.4, 0.4 if i else "NA"] for i in range(ROWS)])
    assert run("combine a.csv b.csv -o out.csv") is None
    bad, *good = load()
    assert list(bad)[3:] == ["CAT", "DOG", "FOX", "owl"] and bad["status"] == "INVALID_INPUT"
    np.testing.assert_allclose(numbers(good, list(bad)[3:]), np.tile(PAPER, (ROWS - 1, 1)), 1e-5)


def test_lookalikes_stop_the_command_until_they_are_called_distinct():
    write("a.csv", ["cat", "red.fox"], [[0.9, 0.1]])
    write("b.csv", ["red fox", "owl"], [[0.5, 0.5]])
    assert "--distinct 'red fox'" in run("combine a.csv b.csv --rule mean")
    assert run("combine a.csv b.csv --rule mean --distinct 'red fox' -o out.csv") is None
    assert list(load()[0])[3:] == ["cat", "owl", "red fox", "red.fox"]


@pytest.mark.parametrize("mask", [-1e4, -1e8, -1e9, -1e17, -1e30, float(np.finfo("f4").min)])
def test_a_finite_mask_rules_its_class_out(mask):
    write("a.csv", [0, 1], [[0, 0]])
    write("b.csv", [1, 2], [[mask, 0]])
    assert run("combine --logits a.csv --logits b.csv -o out.csv") is None
    assert load()[0]["status"] == "OK"
    np.testing.assert_allclose(numbers(load(), "012"), [[0, 0, 1]], atol=1e-6)


def test_logits_far_from_zero_keep_their_differences():
    write("a.csv", CLASSES[:3], [np.log([0.7, 0.1, 0.2]) - 1e8] * ROWS)
    write("b.csv", CLASSES[1:], [np.log([0.2, 0.4, 0.4]) + 1e7] * ROWS)
    assert run("combine --logits a.csv --logits b.csv -o out.csv") is None
    np.testing.assert_allclose(numbers(load()), np.tile(PAPER, (ROWS, 1)), rtol=1e-5)


def test_shuffled_rows_stream_in_chunks_of_one_shape(monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.ones(4), 2 * ROWS + 7)
    write("a.csv", ["id", *CLASSES[:3]], [[i, *p[:3] / p[:3].sum()] for i, p in enumerate(truth)])
    order = rng.permutation(len(truth))
    write("b.csv", [*CLASSES[1:], "id"], [[*np.log(truth[i, 1:]), i] for i in order])
    shapes, combine = [], cj.combine

    def spy(coverage, *, logits, weights, rule):
        shapes.append([(x.shape, x.dtype) for x in (*logits, weights)])
        return combine(coverage, logits=logits, weights=weights, rule=rule)

    monkeypatch.setattr(cj, "combine", spy)
    assert run("combine a.csv b.csv --logits b.csv -o out.tsv") is None
    np.testing.assert_allclose(numbers(load("out.tsv", "\t")), truth, rtol=1e-5)
    assert shapes == [shapes[0]] * 3


def test_a_missing_sample_switches_a_classifier_off_and_a_bad_one_spoils_only_its_row(capsys):
    write_paper()
    with Path("a.csv").open("a") as a, Path("b.csv").open("a") as b:
        a.write("only a,0.1,0.6,0.3\nbad,0.5,nan,0.5\n")
        b.write("bad,0.2,0.4,0.4\nonly b,0.1,0.1,0.8\n")
    assert run("combine a.csv b.csv") is None
    printed = capsys.readouterr()
    *_, only_a, bad, only_b = csv.DictReader(io.StringIO(printed.out))
    expected = [[0.1, 0.6, 0.3, 0], [0, 0.1, 0.1, 0.8]]
    np.testing.assert_allclose(numbers([only_a, only_b]), expected, rtol=1e-5)
    assert list(bad.values()) == ["bad", "", "INVALID_INPUT", "", "", "", ""]
    assert "42 OK, 1 INVALID_INPUT" in printed.err


def test_top_lists_the_likeliest_classes_first():
    write("a.csv", CLASSES[:3], [[1 / 7, 4 / 7, 2 / 7]] * ROWS)
    write("b.csv", CLASSES[1:], [[4 / 9, 2 / 9, 3 / 9]] * ROWS)
    assert run("combine a.csv b.csv --top 2 -o out.csv") is None
    row = load()[-1]
    assert list(row)[3:] == ["class_1", "prob_1", "class_2", "prob_2"]
    assert (row["id"], row["class_1"], row["class_2"]) == (str(ROWS - 1), "dog", "owl")
    np.testing.assert_allclose(numbers([row], ["prob_1", "prob_2"]), [[0.4, 0.3]], rtol=1e-5)


def test_only_what_a_spreadsheet_would_run_is_escaped(capsys):
    ordinary = ["007", "-1", "+1.5", "a-b", "'tis", 'a, "b"\nc', "日本", *map(str, range(ROWS))]
    formulas = ["=1+1", "'=1+1", "@home", "-x7Fq", "+1+1"]
    write_paper(ordinary + formulas)
    assert run("combine a.csv b.csv -o out.csv") is None
    assert [row["id"] for row in load()] == ordinary + ["'" + text for text in formulas]
    assert "5 ids or class names were given a leading apostrophe" in capsys.readouterr().err
    assert run("combine a.csv b.csv --verbatim -o out.csv") is None
    assert [row["id"] for row in load()] == ordinary + formulas


def test_parquet_goes_in_and_comes_out_typed_and_unescaped():
    ids = ["=1+1", "007", *map(str, range(ROWS))]
    write("a.csv", ["ImageId", *CLASSES[:3]], [[i, 0.7, 0.1, 0.2] for i in ids])
    rows = [{"ImageId": i, "dog": 0.2, "fox": 0.4, "owl": 0.4} for i in ids]
    rows[-1]["owl"] = None
    pq.write_table(pa.Table.from_pylist(rows[::-1]), "b.parquet")
    assert run("combine a.csv b.parquet --id ImageId -o out.parquet") is None
    *good, bad = pq.read_table("out.parquet").to_pylist()
    assert [row["id"] for row in good] == ids[:-1]
    assert list(good[0].values()) == ["=1+1", "cat", "OK", *map(pytest.approx, PAPER)]
    np.testing.assert_allclose(numbers(good), np.tile(PAPER, (len(good), 1)), rtol=1e-5)
    assert list(bad.values()) == [ids[-1], None, "INVALID_INPUT", None, None, None, None]


def test_class_names_are_escaped_too_and_another_rule_needs_no_overlap():
    write("a.csv", ["=a", "b"], [[0.9, 0.1]])
    write("b.csv", ["c", "d"], [[0.5, 0.5]])
    assert run("combine a.csv b.csv --rule mean -o out.csv") is None
    [row] = load()
    assert row["prediction"] == "'=a"
    np.testing.assert_allclose(numbers([row], ["'=a", *"bcd"]), [[0.45, 0.05, 0.25, 0.25]], 1e-5)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("combine", "Name the files"),
        ("combine a.csv far.csv", r"disconnected.*'cat'.*\(in a.csv\).*'eel'.*\(in far.csv\)"),
        ("combine a.csv none.csv", "none.csv"),
        ("combine a.csv --logits none.csv", "none.csv"),
        ("combine a.csv b.csv --rule best", "Unknown rule 'best'"),
        ("combine a.csv b.csv --weights 3", "--weights is '3'.*each of a.csv, b.csv"),
        *[
            (f"combine a.csv b.csv --weights={text}", "must be finite, not negative, and not all 0")
            for text in ("3,-1", "0,0", "1,nan", "inf,1", "3;1", "")
        ],
        ("combine a.csv out.csv", "out.csv is also an input"),
        ("combine a.csv status.csv", "The class 'status' has the name of one of the output's"),
        ("combine a.csv b.csv --fitted a.csv", "a.csv is not a ctmc_jax.fit file"),
        ("combine a.csv b.csv --fitted fit.json --rule ctmc", "fitted for the mean rule"),
        ("combine a.csv --fitted fit.json", "fit.json was fitted for 2 classifiers"),
        ("combine b.csv a.csv --fitted fit.json", "with class 'cat'.*classifier 0 is b.csv"),
        ("fit a.csv b.csv --labels y.csv --rule vote", "vote rule sees only hard labels"),
        ("fit a.csv b.csv --labels y.csv --id key", "--id names 'key', but no file has"),
        ("fit a.csv b.csv --labels a.csv", "a.csv, line 1: one column must be named label"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_output_untouched(save, command, message):
    write_paper()
    write_fit("fit.json", [1, 1], [1, 1])
    save("far.csv", "eel,ray\n1,0\n"), save("status.csv", "cat,status\n1,0\n")
    save("y.csv", "id,label\n0,cat\n"), save("out.csv", "before")
    assert re.match(f"error: .*{message}", run(f"{command} -o out.csv"))
    assert Path("out.csv").read_text() == "before"


def test_an_output_that_is_no_table_is_refused():
    write_paper()
    assert "should end in .csv or .tsv" in run("combine a.csv b.csv -o out.npz")
    assert "not a regular file" in run("combine a.csv b.csv -o .")


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_failure_in_the_last_chunk_leaves_the_output_untouched(save, monkeypatch, tmp_path, out):
    write_paper(range(2 * ROWS))
    save(out, "before")
    chunks = outputs.AlignedOutputs.chunks

    def failing(self):
        yield next(chunks(self))
        raise OSError("No space left on device")

    monkeypatch.setattr(outputs.AlignedOutputs, "chunks", failing)
    assert run(f"combine a.csv b.csv -o {out}") == "error: No space left on device"
    assert Path(out).read_text() == "before"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "b.csv", out]


def test_fit_cools_an_overconfident_classifier_and_combine_uses_it():
    _, labels = write_validation()
    files = "--logits a.csv --logits b.csv"
    assert run(f"fit {files} --labels y.csv --rule mean --regularisation 1 -o fit.json") is None
    saved = json.loads(Path("fit.json").read_text())
    calm, overconfident = (entry["temperature"] for entry in saved["classifiers"])
    assert overconfident > 3 * calm
    assert run(f"combine {files} --fitted fit.json -o out.csv") is None
    loss = -np.mean([np.log(float(row[label])) for row, label in zip(load(), labels, strict=True)])
    assert loss == pytest.approx(saved["log_loss"], rel=1e-4)


def test_fit_learns_a_stack_that_combine_and_compare_apply(capsys):
    """The classifier calls each cat a dog, each dog a fox and each fox a cat."""
    said = 0.1 + 0.7 * np.roll(np.eye(3), 1, axis=1)
    write("a.csv", ["id", *CLASSES[:3]], [[i, *said[i % 3]] for i in range(ROWS)])
    write("y.csv", ["id", "label"], [[i, CLASSES[i % 3]] for i in range(ROWS)])
    assert run("fit a.csv --labels y.csv --rule mean --stack -o fit.json") is None
    held_out = json.loads(Path("fit.json").read_text())["held_out_log_loss"]
    assert f"Expect {held_out:.4f} on new rows" in capsys.readouterr().out
    assert run("combine a.csv --fitted fit.json -o out.csv") is None
    assert numbers(load(), CLASSES[:3]).argmax(1).tolist() == [i % 3 for i in range(ROWS)]
    assert run("compare a.csv --labels y.csv --rule mean --fitted fit.json") is None
    assert re.search(r"^\W*fitted mean\W+0\.0\b", capsys.readouterr().out, re.MULTILINE)


def test_compare_scores_a_fit_beside_the_plain_rule(capsys):
    logits, labels = write_validation()
    write_fit("fit.json", [1, 3], [1, 10])
    files = "--logits a.csv --logits b.csv"
    Path("y.csv").write_text(Path("y.csv").read_text().replace("id,", "key,"))
    assert run(f"compare {files} --id key --labels y.csv --rule ctmc --fitted fit.json") is None
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    [fitted] = [line for line in lines if line[:1] == ["fitted"]]
    probs, chosen = np.zeros((ROWS, 4)), labels[:, None] == np.array(CLASSES)
    probs[:, :3] += 0.25 * softmax(logits[:, :3], axis=1)
    probs[:, 1:] += 0.75 * softmax(logits[:, 1:], axis=1)
    assert f"{100 * np.mean(probs.argmax(1) != chosen.argmax(1)):.1f}" in fitted
    assert f"{-np.log(probs[chosen]).mean():.3f}" in fitted
    assert any(line[:1] == ["ctmc"] for line in lines)


def test_compare_counts_a_label_that_no_classifier_knows_as_wrong(capsys):
    write_paper()
    write("y.csv", ["id", "label"], [[i, "cat" if i % 4 else "yak"] for i in range(ROWS)])
    assert run("compare a.csv b.csv --labels y.csv --rule ctmc") is None
    assert re.search(r"^\W*ctmc\W+25\.0\b", capsys.readouterr().out, re.MULTILINE)


def test_a_fit_is_refused_for_its_files_in_another_order():
    write_validation()
    assert run("fit --logits a.csv --logits b.csv --labels y.csv --rule mean -o fit.json") is None
    Path("test").mkdir()
    Path("a.csv").rename("test/b.csv"), Path("b.csv").rename("test/a.csv")
    message = run("combine --logits test/b.csv --logits test/a.csv --fitted fit.json")
    assert "fit.json was fitted for a.csv, b.csv. List them in that order" in message


def test_without_pyarrow_the_command_loads_and_names_the_extra():
    script = "import sys; sys.modules['pyarrow'] = None; from ctmc_jax._cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "combine", "a.csv"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.endswith("needs pyarrow. Install ctmc_jax's `tables` extra.\n")


def write_gaps():
    """The known answers for a mask, in files. The first model gives only its top classes."""
    write("a.csv", ["id", 0, 1, 2], [["x", 0.6, "", 0.1], ["y", 1, "", ""], ["z", "", "", ""]])
    write("b.csv", ["id", 1, 2, 3], [["x", 0.2, 0.5, 0.3], ["y", 0.2, 0.5, 0.3], ["z", "", "", ""]])
    write("c.csv", ["id", 0, 3], [["x", *np.log([25, 75])], ["y", "", 7], ["w", 0, "inf"]])


def test_an_empty_cell_is_invalid_and_the_warning_names_the_flag(capsys):
    write_gaps()
    assert run("combine b.csv -o out.csv") is None
    assert re.search("line 4: column '1' is empty.*--empty-uncovered", capsys.readouterr().err)
    assert "--empty-uncovered" in run("combine a.csv b.csv")


def test_under_the_flag_an_empty_cell_is_not_covered_and_each_bad_row_is_explained(capsys):
    write_gaps()
    assert run("combine a.csv b.csv --logits c.csv --empty-uncovered -o out.csv") is None
    rows, err = load(), capsys.readouterr().err
    assert [row["status"] for row in rows] == ["OK", "NOT_UNIQUE", *["INVALID_INPUT"] * 2]
    expected = [[0.3004770, 0.1399046, 0.2114467, 0.3481717]]
    np.testing.assert_allclose(numbers(rows[:1], "0123"), expected, atol=1e-6)
    assert "c.csv, line 4: column '3' is inf" in err
    assert "sample 'y', nothing connects the groups of classes ['0'] and ['1', '2', '3']" in err
    assert "INVALID_INPUT in 2 of 4 rows. For sample 'z', no classifier is active" in err


def test_fit_learns_biases_that_combine_applies(capsys):
    write("a.csv", ["id", "cat", "dog", "fox"], [[i, 0.5, 0.5, ""] for i in range(ROWS)])
    write("y.csv", ["id", "label"], [[i, "cat" if i % 4 else "dog"] for i in range(ROWS)])
    assert (
        run("fit a.csv --labels y.csv --empty-uncovered --bias --regularisation 1 -o fit.json")
        is None
    )
    assert "biases" in capsys.readouterr().out
    assert run("combine a.csv --fitted fit.json --empty-uncovered -o out.csv") is None
    # With biases of ±b, the loss and penalty are least where 40 p + b = 30 and p = 1 / (1 + e^-2b).
    np.testing.assert_allclose(numbers(load()[:1], CLASSES[:3]), [[0.7371, 0.2629, 0]], atol=1e-3)
    assert run("compare a.csv --labels y.csv --empty-uncovered --rule ctmc") is None
    assert "0.693" in capsys.readouterr().out
