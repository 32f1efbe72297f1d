"""Files as people save them give the clean file's numbers, or a message with the place."""

import gzip
import json
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

from ctmc_jax._cli import archive, delimited, parquet
from ctmc_jax._cli.files import open_files
from ctmc_jax._cli.messages import InputError

CLEAN = "id,cat,dog,red fox\n007,0.7,0.1,0.2\n7,0.25,0.5,0.25\ncafé,0,1,0\n"
NO_IDS = "cat,dog,red fox\n0.7,0.1,0.2\n0.25,0.5,0.25\n0,1,0\n"
IDS, CLASSES = ["007", "7", "café"], ("cat", "dog", "red fox")
PROBS = np.array([[0.7, 0.1, 0.2], [0.25, 0.5, 0.25], [0, 1, 0]])


def read(*names, logits=(), ids=(), distinct=()):
    """The classes, the ids, each file's probabilities, and the weights."""
    with open_files(list(map(Path, names)), list(map(Path, logits)), ids, distinct) as files:
        [(ids, batch)] = files.read().chunks()
    probs = [softmax(np.where(own < np.inf, own, np.nan), axis=1) for own in batch["logits"]]
    return files.coverage.classes, ids.to_pylist(), probs, batch["weights"]


def read_labels(name, labels, ids=(), distinct=()):
    """The labels as indices, or as names where no class has them, and the probabilities."""
    with open_files([Path(name)], [], ids, distinct, labels=Path(labels)) as files:
        _, names, batch = files.read_labelled()
    index = {name: i for i, name in enumerate(files.coverage.classes)}
    return [index.get(name, name) for name in names], softmax(batch["logits"][0], axis=1)


def refused(message):
    return pytest.raises(InputError, match=".*".join(map(re.escape, message.split("…"))))


FORMS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old mac line ends": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: re.sub(r"([^,\n]+)", r'"\1"', text),
    "quotes after spaces": lambda text: re.sub(r"([^,\n]+)", r' "\1"', text),
    "quotes between spaces": lambda text: re.sub(r"([^,\n]+)", r' "\1" ', text).replace(",", ";"),
    "title": lambda text: "\nOutputs of run 2\n,,\n" + text,
    "title with a comma": lambda text: "Outputs, run 2\n" + text.replace(",", ";"),
    "title of two lines": lambda text: '"Outputs\nof run 2",,\n' + text,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "empty lines": lambda text: text.replace("\n", "\n\n  \n"),
    "empty rows": lambda text: text.replace("\n", "\n,,,\n,,\n"),
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "remarks": lambda text: text.replace("\n", ",fine\n").replace("fine", "remarks", 1),
    "few remarks": lambda text: text.replace("\n", ",NA\n").replace("NA", "x", 1)[:-3] + "see 12",
    "dates": lambda text: text.replace("\n", ",2024-01-15\n").replace("2024-01-15", "saved", 1),
    "capital id": lambda text: text.replace("id", "ID"),
    "numpy's header": lambda text: "# " + text,
    "decomposed accent": lambda text: text.replace("é", "e\u0301"),
    "other column order": lambda text: "\n".join(
        ",".join(line.split(",")[::-1]) for line in text.splitlines()
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("text", "expected"), [(CLEAN, IDS), (NO_IDS, ["0", "1", "2"])], ids=["ids", "none"]
)
def test_every_form_of_a_table_reads_the_same(save, form, text, expected):
    classes, ids, [probs], _ = read(save("a.csv", FORMS[form](text)))
    assert (classes, ids) == (CLASSES, expected)
    np.testing.assert_allclose(probs, PROBS, rtol=1e-6)


def test_quotes_after_a_space_are_no_part_of_a_name(save, capsys):
    save("a.csv", 'id, "cat", "dog"\n1, 0.5, 0.5\n'), save("b.csv", "id,dog,owl\n1,0.5,0.5\n")
    assert read("a.csv", "b.csv")[0] == ("cat", "dog", "owl")
    assert "warning" not in capsys.readouterr().err


def test_quotes_after_a_space_protect_a_separator_in_every_row(save):
    save("a.csv", '"cat, tabby", "dog", "id"\n1, 0, "x, 1"\n0, 1, "# 2"\n')
    save("y.csv", 'id, label\n# 2, "dog"\n"x, 1", "cat, tabby"\n')
    assert read("a.csv")[:2] == (("cat, tabby", "dog"), ["x, 1", "# 2"])
    assert read_labels("a.csv", "y.csv")[0] == [0, 1]


def test_a_compressed_table_is_read(save):
    np.testing.assert_allclose(
        read(save("a.csv.gz", gzip.compress(CLEAN.encode())))[2][0], PROBS, 1e-6
    )
    with refused("b.csv.gz cannot be read"):
        read(save("b.csv.gz", gzip.compress(CLEAN.encode())[:-20]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a.csv is empty"),
        ("id,a,b", "a.csv has no rows below its header"),
        ("Title\n\nid,a,b\n1,1,0\n\n2,1,no\n3,x,0\n", "a.csv, line 6, column 'b': 'no' is not a"),
        ('id,a,b\nx,"1\n",0\n2,70%,30%\n', "a.csv, line 4, column 'a': '70%' is not a number"),
        ("a;b\n0.5;0.5\n1,234;0\n", "a.csv, line 3, column 'a': '1,234' has another decimal mark"),
        ("id,a,b\nx,1,0\ny,1,0\n\nx,0,1\n", "a.csv, line 5: duplicate id 'x'…a.csv, line 2"),
        ("id,a,b\nx,1,0\n,1,0\n", "a.csv, line 3: the id is empty"),
        ("id,a,ID\nx,1,0\n", "a.csv, line 1: columns 1 and 3 are both named as the id"),
        (",a,b\n0,1,0\n1,0,1\n", "a.csv, line 2: column 1 holds '0', but is unnamed"),
        ("Unnamed: 0,a,b\n0,1,0\n", "a.csv, line 2: column 1 holds '0', but is unnamed"),
        ("id,a,b\nx,1,0\ny,1,0\nz,1\n", "a.csv, line 4: the row has 2 cells…has 3"),
        ("id,a,a \nx,1,0\n", "a.csv has 2 columns for the class 'a'"),
        ("0.7,0.3\n0.4,0.6\n", "a.csv, line 1: '0.7', '0.3' look like outputs"),
        ("a,b\n2,-1\n0.5,3\n", "a.csv, line 2: column 'b' is -1.0…--logits"),
        ("a,b\n70,30\n", "a.csv, line 2: the row sums to 100…percentages"),
        ("1.0,0.0\n0.0,1.0\n", "a.csv, line 1: '1.0', '0.0' look like outputs"),
        ("id,dog\n1,9.5\n", "a.csv, line 1: the only class is 'dog'…binary"),
        (
            "# cat dog\n0.7 0.3\n",
            "the only class is 'cat dog'. Give each class a column, between commas",
        ),
        ('a,b,id\n1,0,x\n1,0,"y\n1,0,z\n', "a.csv, line 3: the id holds the rows below it"),
        ("id,a,b,c\nx,1,0,0%\n", "a.csv, line 2, column 'c': '0%' is not a number"),
        ("id,a,b,c\nx,1,0,#DIV/0!\n", "a.csv, line 2, column 'c': '#DIV/0!' is not a number"),
        ("id,a,b,c\nx,1,0,-\ny,1,0,0\n", "a.csv, line 2, column 'c': '-' is not a number"),
        ("id,a,b,\nx,0.99,0,0.01\n", "a.csv, line 2: column 4 holds '0.01', but is unnamed"),
        ("a,b\n1,\n0,\n", "a.csv, line 2: column 'b' is empty or NaN"),
        (CLEAN.encode("cp1252"), "a.csv, line 4: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "a.csv, line 1: this is not UTF-8"),
        pytest.param(
            b"a,b\r\n" + b"1,0\r\n" * 9000 + b"1,\xe9\r\n",
            "a.csv, line 9002: this is not UTF-8",
            id="a late byte that is not UTF-8",
        ),
        (b"id,a,b\n" + b"x,1,0\n" * 99 + b"\xe9,1,0\n", "a.csv, line 101: this is not UTF-8"),
    ],
)
def test_a_faulty_table_is_refused_with_the_place(save, text, message):
    with refused(message):
        read(save("a.csv", text))


@pytest.mark.parametrize(
    ("text", "logits", "message"),
    [
        ("a,b\n1,0\nnan,1\n0,1\n", False, "a.csv, line 3: column 'a' is empty or NaN. 1 of 3"),
        ("a,b\n1,0\n0,1\n1,1\n", False, "a.csv, line 4: the row sums to 2. 1 of 3"),
        ("a,b,c\n0.3,2.5,1\n", True, "a.csv: column 'c' holds only whole numbers"),
    ],
)
def test_a_doubtful_table_is_read_with_a_warning(save, capsys, text, logits, message):
    read(save("a.csv", text), logits=["a.csv"] * logits)
    assert f"warning: {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n0.5,0.5\n", "a.csv is read as logits, but every row is probabilities"),
        ("a,b\n" + "1,0\n0,1\n" * 5, "a.csv is read as logits, but every row is probabilities"),
        ("a,b\n70.5,29.5\n", "every row is probabilities or percentages"),
        ("a,b,fold\n0.317,2.504,1\n", "a.csv: column 'fold' holds only whole numbers"),
        ("a,b,label\n" + "0.3,2.5,1\n" * 10, "a.csv: column 'label' holds only whole numbers"),
        ("en,id,ms\n0.1,5.3,1.1\n", "a.csv, line 1: the column id holds fractions…--id id"),
        ("id,a,b\nx,1.5,2\ny,-3,0.5\nz,4,1\nSum,2.5,3.5\n", "line 5: remove this row of totals"),
    ],
)
def test_what_is_not_logits_is_never_read_as_logits(save, text, message):
    with refused(message):
        read(logits=[save("a.csv", text)])


@pytest.mark.parametrize(
    "text", ["a,b\n0,1\n", "a,b,c\n" + "0,0.317,-1e9\n" * 10, "id,a,b\n1.1,2.5,0.5\n"]
)
def test_round_logits_masks_and_named_ids_are_read_in_silence(save, capsys, text):
    read(logits=[save("a.csv", text)], ids=["id"] * text.startswith("id"))
    assert "warning" not in capsys.readouterr().err


def test_logits_keep_their_differences_and_probabilities_their_range(save):
    save("a.csv", "a,b,c\n100000000.25,-1e300,-inf\n")
    save("b.csv", "a,b\n1,1e-60\n")
    with open_files([Path("b.csv")], [Path("a.csv")]) as files:
        [(_, batch)] = files.read().chunks()
    np.testing.assert_allclose(batch["logits"][0], [[0, -60 * np.log(10)]], rtol=1e-15)
    assert batch["logits"][1].tolist() == [[100000000.25, -1e300, -np.inf]]


@pytest.mark.parametrize("cell", ["NA", "N/A", "n/a", "#N/A", "NULL", "<NA>", "NaN"])
def test_a_missing_value_is_an_empty_cell_but_may_be_an_id_or_a_class(save, capsys, cell):
    save("a.csv", f"id;{cell};z\n{cell};0,25;0,75\nx;1;{cell}\n")
    classes, ids, [probs], _ = read("a.csv")
    assert (classes, ids) == ((cell, "z"), [cell, "x"])
    np.testing.assert_allclose(probs, [[0.25, 0.75], [np.nan, np.nan]])
    assert "line 3: column 'z' is empty or NaN" in capsys.readouterr().err
    assert read_labels("a.csv", save("y.csv", f"id,label\n{cell},{cell}\n"))[0] == [0]


def test_remarks_are_left_out_with_a_note_however_late_they_start(save, monkeypatch, capsys):
    monkeypatch.setattr(delimited, "_BLOCK_CELLS", 24)
    assert read(save("a.csv", "a,note,b\n" + "1,,0\n" * 30 + "1,blurred,0\n"))[0] == ("a", "b")
    assert "a.csv: left out the columns of text, 'note'" in capsys.readouterr().err
    with refused("a.csv, line 2, column 'c': 'failed' is not a number"):
        read(save("a.csv", "a,c,b\n" + "1,failed,0\n" * 30 + "0.5,0.5,0\n" * 2))


@pytest.mark.parametrize("uncovered", [False, True])
@pytest.mark.parametrize("cells", [",,", "-,?,-", "blurred,3,dark", "see,0.5,"])
def test_a_column_of_few_numbers_is_a_remark_unless_it_is_a_class_elsewhere(save, cells, uncovered):
    rows = (f"{i},0.25,0.75,{cell}\n" for i, cell in enumerate(cells.split(",")))
    save("a.csv", "id,a,b,note\n" + "".join(rows))
    save("b.csv", "id,b,Note\n0,0.5,0.5\n")

    def classes(*names, distinct=None):
        with open_files(list(map(Path, names)), [], [], distinct, uncovered) as files:
            return files.coverage.domains[0]

    assert classes("a.csv") == classes("a.csv", "a.csv") == ("a", "b")
    assert classes("a.csv", "b.csv") == classes("a.csv", distinct=["note"]) == ("a", "b", "note")
    np.testing.assert_allclose(read("a.csv")[2][0], [[0.25, 0.75]] * 3)


LOGITS = np.random.default_rng(0).normal(size=(12, 3))


def save_logits(path, names, *extra):
    table = np.column_stack([LOGITS, *extra])
    np.savetxt(path, table, "%.6f", ",", header=names, comments="")
    return path


@pytest.mark.parametrize(
    ("name", "column", "sign"),
    [
        ("x", softmax(LOGITS, 1).max(1).round(2), "is each row's top probability"),
        ("x", LOGITS.max(1), "is each row's top logit"),
        ("Max_Prob", LOGITS[::-1, 0], "is named like a measure"),
        ("entropy", LOGITS[::-1, 0], "is named like a measure"),
    ],
)
def test_a_measure_among_logits_is_refused_until_it_is_called_a_class(name, column, sign):
    files = [save_logits(path, f"a,b,c,{name}", column) for path in ("a.csv", "b.csv")]
    with refused(f"a.csv: column '{name}' {sign}…--distinct {name}."):
        read(logits=files)
    assert name in read(logits=files, distinct=[name])[0]


def test_a_loss_is_a_class_if_another_file_has_it():
    with refused("a.csv: column 'loss' is named like a measure"):
        read(logits=[save_logits("a.csv", "win,draw,loss")])
    assert "loss" in read(logits=["a.csv", save_logits("b.csv", "win,void,loss")])[0]


@pytest.mark.parametrize("index", ['""', "Unnamed: 0"])
def test_the_index_that_r_and_pandas_save_beside_the_ids_is_left_out(save, index):
    save("a.csv", f'{index},"id","cat","dog"\n"1","x",0.25,0.75\n"2","y",1,0\n')
    assert read("a.csv")[:2] == (("cat", "dog"), ["x", "y"])


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f8", "F"), (">f4", "C")])
def test_an_archive_reads_as_the_table_does(monkeypatch, write, dtype, order):
    monkeypatch.setattr(archive, "_BLOCK_BYTES", 128)
    ids = [f"{i:03}" for i in range(12)]
    write(
        "a.npz",
        classes=np.array(CLASSES, "S"),
        probs=PROBS.repeat(4, 0).astype(dtype, order),
        id=ids,
    )
    classes, found, [values], _ = read("a.npz")
    assert (classes, found) == (CLASSES, ids)
    np.testing.assert_allclose(values, PROBS.repeat(4, 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"probs": PROBS}, "a.npz must hold one array named classes, but holds 'probs'"),
        ({"classes": CLASSES, "probs": PROBS, "logits": PROBS}, "one array named logits or probs"),
        ({"classes": CLASSES[:2], "probs": PROBS}, "probs is float64 of shape (3, 3)…2 classes"),
        ({"classes": CLASSES, "probs": PROBS.astype(str)}, "must be real numbers"),
        ({"classes": "cat", "probs": PROBS}, "a.npz: classes is <U3 of shape ()"),
        ({"classes": CLASSES, "probs": PROBS, "id": [1, 2]}, "a.npz has 2 ids, but 3 rows"),
        ({"classes": CLASSES, "probs": PROBS, "id": [1, 2, 1]}, "a.npz, index 2: duplicate id '1'"),
        ({"classes": CLASSES, "probs": PROBS, "ids": IDS}, "a.npz has no ids…--id ids"),
    ],
)
def test_a_faulty_archive_is_refused(arrays, message):
    np.savez("a.npz", **arrays)
    with refused(message):
        read("a.npz")


def test_the_flag_cannot_contradict_an_archive():
    np.savez("a.npz", classes=CLASSES, probs=PROBS)
    with refused("a.npz is named by --logits, but its array is named probs"):
        read(logits=["a.npz"])


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(save):
    np.savez("a.npz", classes=np.array([Trap()]), probs=PROBS)
    with refused("a.npz: classes…Python objects…dtype=str"):
        read("a.npz")
    with refused("b.npz is not an .npz archive"):
        read(save("b.npz", pickle.dumps(Trap())))
    assert not Path("unpickled").exists()


def test_ids_line_up_rows_across_blocks_and_switch_off_a_file_that_lacks_them(
    save, monkeypatch, capsys
):
    monkeypatch.setattr(delimited, "_BLOCK_CELLS", 24)
    rng = np.random.default_rng(0)
    numbers = [np.arange(90), rng.permutation(100)[:80], np.r_[1:50, 70:100]]
    for k, own in enumerate(numbers):
        save(f"{k}.csv", "id,a,b\n" + "".join(f"{n},{n / 100},{1 - n / 100}\n" for n in own))
    _, ids, probs, weights = read("0.csv", "1.csv", "2.csv")
    order = np.array(ids, int)
    assert order.tolist() == list(dict.fromkeys(np.concatenate(numbers)))
    for k, own in enumerate(numbers):
        np.testing.assert_array_equal(weights[:, k], has := np.isin(order, own))
        np.testing.assert_allclose(probs[k][has, 0], order[has] / 100, rtol=1e-6)
    assert "2.csv lacks 21 of 100 ids, first '0'" in capsys.readouterr().err


def test_a_fault_in_a_late_block_has_the_right_line(save, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CELLS", 24)
    with refused("a.csv, line 302, column 'b'"):
        read(save("a.csv", "a,b\n" + "1,0\n\n \n" * 100 + "1,o\n"))


def test_a_file_without_ids_follows_the_order_of_those_with_them(save):
    _, ids, probs, _ = read(save("a.csv", NO_IDS), save("b.csv", CLEAN))
    assert ids == IDS
    np.testing.assert_array_equal(*probs)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([NO_IDS, NO_IDS + "1,0,0\n"], "0.csv has 3 rows, but 1.csv has 4"),
        ([CLEAN, NO_IDS + "1,0,0\n"], "1.csv has 4 rows, but 0.csv has 3"),
        (
            [CLEAN, "id,cat,dog\n7,1,0\n007,1,0\ncafé,1,0\n", NO_IDS],
            "2.csv has no ids…1.csv, line 2",
        ),
        ([CLEAN, "id,cat,dog\n8,1,0\n"], "0.csv shares no id with another file…'007'…'8'"),
        ([CLEAN, CLEAN.replace("\n7,", "\n7.0,")], "1.csv has ids such as '7.0'…'7'"),
        ([CLEAN, CLEAN.replace("café", "CAFÉ")], "1.csv has ids such as 'CAFÉ'…'café'"),
        (["id,a,b\n09,1,0\n10,1,0\n", "id,a,b\n9,1,0\n10,1,0\n"], "ids such as '9'…'09'"),
        (
            ["a,b\n1,0\n,\n0,1\n1,0\n", "a,b\n1,0\n0,1\n,\n1,0\n"],
            "have empty rows, which may be samples",
        ),
    ],
)
def test_files_that_do_not_agree_are_refused(save, texts, message):
    with refused(message):
        read(*(save(f"{k}.csv", text) for k, text in enumerate(texts)))


def test_a_file_with_both_spellings_shows_that_they_are_two_classes(save):
    classes, *_ = read(save("a.csv", "a,b\n1,0\n"), save("b.csv", "A,a\n1,0\n"))
    assert classes == ("A", "a", "b")


def test_numbers_as_class_names_stay_text_in_numeric_order(save):
    save("a.csv", "10,007,2\n1,0,0\n"), save("b.csv", "7,2\n1,0\n")
    assert read("a.csv", "b.csv", distinct=["7"])[0] == ("2", "007", "7", "10")


@pytest.mark.parametrize(
    "text",
    [
        "id,label\ncafé,dog\n007,red fox\n7,cat\nother,owl\n",
        "Truth\n\nLabel;Note;ID\nred fox;;007\ncat;x;7\ndog;;café\n",
        "id,species\n007,red fox\n7,cat\ncafé,dog\n",
        "label\nred fox\ncat\ndog\n",
        "label,note\nRed_Fox,\nCAT,unsure\nDog,\n",
    ],
)
def test_labels_are_matched_by_id_or_position(save, text):
    assert read_labels(save("a.csv", CLEAN), save("y.csv", text))[0] == [2, 0, 1]


def test_samples_without_a_label_are_left_out(save, capsys):
    np.savez("y.npz", id=["café", "007"], label=["dog", "cat"])
    targets, probs = read_labels(save("a.csv", CLEAN), "y.npz")
    assert targets == [0, 1]
    np.testing.assert_allclose(probs, PROBS[[0, 2]], rtol=1e-6)
    assert "y.npz lacks 1 of 3 labels, first for '7'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n7,cat\n007,Cat\n", "'cat' of the outputs and class 'Cat' of y.csv look alike"),
        ("id,label\n7,cat\n007,red.fox\n", "'red fox' of the outputs…'red.fox' of y.csv"),
        ("label\n0\n1\n2\n", "y.csv: none of the labels, '0'…not its index"),
        ("id,label\n7,cat\n7,dog\n", "y.csv, line 3: duplicate id '7'"),
        ("id,label\n8,cat\n", "y.csv labels none of the ids, such as '007'"),
        ("cat\ncat\ndog\n", "y.csv has 2 rows, but a.csv has 3"),
        ("id,x,y\n7,cat,dog\n", "y.csv, line 1: one column must be named label"),
        (",label\n7,cat\n007,cat\ncafé,dog\n", "y.csv, line 1: no id column…--id ''"),
        ("file,label\n7,cat\n007,cat\ncafé,dog\n", "y.csv, line 1…'file'…name it id"),
    ],
)
def test_faulty_labels_are_refused(save, text, message):
    with refused(message):
        read_labels(save("a.csv", CLEAN), save("y.csv", text))


def test_a_label_that_no_classifier_knows_is_kept_and_named(save, capsys):
    save("a.csv", CLEAN), save("y.csv", "label\ncat\nyak\nCat\n")
    assert read_labels("a.csv", "y.csv", distinct=["Cat"])[0] == [0, "yak", "Cat"]
    assert "y.csv: no classifier knows 'yak', 'Cat'" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["", "NA", "-1", "-100"])
def test_a_sample_with_an_empty_label_is_left_out(save, capsys, cell):
    labels = save("y.csv", f"id,label\n007,dog\n7,{cell}\ncafé,cat\n")
    targets, probs = read_labels(save("a.csv", CLEAN), labels)
    assert targets == [1, 0]
    np.testing.assert_allclose(probs, PROBS[[0, 2]], rtol=1e-6)
    assert "y.csv lacks 1 of 3 labels, first for '7'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("one", "other"),
    [("DOG", "dog"), ("red fox", "Red_Fox"), ("RedFox", "red\xa0 fox"), ("Straße", "STRASSE")],
)
def test_names_that_differ_in_case_or_spacing_are_one_class_unless_distinct(save, one, other):
    save("a.csv", f"id,CAT,{one}\n1,0.25,0.75\n"), save("b.csv", f"id,{other},owl\n1,0.9,0.1\n")
    classes, _, probs, _ = read("a.csv", "b.csv")
    assert classes == ("CAT", *sorted([one, "owl"]))
    assert probs[1][0, classes.index(one) - 1] == pytest.approx(0.9)
    assert set(read("a.csv", "b.csv", distinct=[other])[0]) == {"CAT", one, other, "owl"}


def test_a_third_spelling_of_two_classes_is_refused(save):
    with refused("'Cat' of a.csv and class 'CAT' of b.csv look alike"):
        read(save("a.csv", "Cat,cat\n1,0\n"), save("b.csv", "CAT,dog\n1,0\n"))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("red.fox", "red fox"),
        ("red-fox", "red fox"),
        ("Cooper.s.hawk", "Cooper's hawk"),
        ("X3", "3"),
        ("X.1", "-1"),
        ("X18.25", "18-25"),
        ("C..", "C++"),
        ("007", "7"),
        ("+1", "1"),
        ("class_01", "class_1"),
        ("cafe", "café"),
        ("Cafe", "café"),
        ("smørrebrød", "smorrebrod"),
        ("dog", "dog\u200b"),
        ("dog", "\ufeffdog"),
        ("bulldog", "bull\xaddog"),
        ("dog", "'dog'"),
        ("Cooper's hawk", "Cooper’s hawk"),
        ("x-ray", "x–ray"),
        ("dog", "ｄｏｇ"),
    ],
)
def test_lookalikes_are_refused_until_the_suggested_flag_tells_them_apart(save, one, other):
    save("a.csv", f"owl,{one}\n1,0\n"), save("b.csv", f"owl,{other}\n1,0\n")
    with refused(f"{one!r} of a.csv and class {other!r} of b.csv look alike") as error:
        read("a.csv", "b.csv")
    distinct = shlex.split(str(error.value).split("--distinct")[1][:-1])
    assert set(read("a.csv", "b.csv", distinct=distinct)[0]) == {"owl", one, other}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *[("猫", "犬"), ("кот", "кит"), ("か", "が"), ("कम", "काम"), ("👍", "👎"), ("C#", "C++")],
        *[("1", "-1"), ("3.5", "35"), ("0.05", "0.5"), ("1_10", "11_0"), ("pate,pâté", "pâté")],
    ],
)
def test_names_that_plainly_differ_are_two_classes(save, first, second):
    save("a.csv", f"owl,{first}\n1{',0' * len(first.split(','))}\n")
    classes, *_ = read("a.csv", save("b.csv", f"owl,{second}\n1,0\n"))
    assert set(classes) == {"owl", *first.split(","), second}


@pytest.mark.parametrize("classes", ["0,3,10", "0.0,3.0,10.0"])
@pytest.mark.parametrize("style", ["%d", "%.1f", "%.18e", "archive"])
def test_a_whole_float_labels_the_class_of_that_number(save, classes, style):
    labels, name = np.array([10.0, 0.0, 3.0]), "y.npz" if style == "archive" else "y.csv"
    if style == "archive":
        np.savez(name, label=labels)
    else:
        np.savetxt(name, labels, style, header="label")
    save("a.csv", CLEAN.replace("cat,dog,red fox", classes))
    assert read_labels("a.csv", name)[0] == [2, 0, 1]


@pytest.mark.parametrize("label", ["3.5", "3.0000000000000000001", "03", "4.0"])
def test_a_label_is_never_rounded_to_a_class(save, label):
    with refused(f"'{label}'"):
        read_labels(save("a.csv", "3,5\n1,0\n"), save("y.csv", f"label\n{label}\n"))


def test_whole_floats_are_the_classes_that_another_file_writes_as_integers(save, capsys):
    save("a.csv", "10.0,2.000e+00,30.0\n0.7,0.1,0.2\n")
    classes, _, probs, _ = read("a.csv", save("b.csv", "2,10\n0.25,0.75\n"))
    assert classes == ("2", "10", "30.0")
    np.testing.assert_allclose(probs[0], [[0.1, 0.7, 0.2]], rtol=1e-6)
    assert "warning" not in capsys.readouterr().err


def test_a_file_with_both_3_and_3_point_0_keeps_them_apart(save):
    save("a.csv", "3,3.0\n1,0\n0,1\n")
    assert read("a.csv", save("b.csv", "3.0,4\n1,0\n0,1\n"))[0] == ("3", "3.0", "4")
    assert read_labels("a.csv", save("y.csv", "label\n3.0\n3\n"))[0] == [1, 0]


@pytest.mark.parametrize("name", ["ImageId", "image name", "", "Unnamed: 0"])
def test_the_id_column_may_have_the_name_that_the_error_suggests(save, name):
    save("a.csv", "Outputs\n" + CLEAN.replace("id", name))
    with pytest.raises(InputError, match="--id") as error:
        read("a.csv")
    [suggested] = shlex.split(str(error.value).split("--id")[1].split(".")[0])
    classes, ids, [probs], _ = read("a.csv", ids=[suggested])
    assert (classes, ids) == (CLASSES, IDS)
    np.testing.assert_allclose(probs, PROBS, rtol=1e-6)


def test_ids_that_are_numbers_get_the_same_advice(save, capsys):
    save("a.csv", "cat,ImageId,dog\n0.5,4,0.5\n0.25,5,0.75\n")
    with refused("the row sums to 5…--id ImageId"):
        read("a.csv")
    read(logits=["a.csv"])
    assert re.search("warning: .*--id ImageId", capsys.readouterr().err)


def test_each_file_may_have_its_own_name_for_the_id(save):
    save("a.csv", "Outputs,run 2,\nImageId,a,b\nx,1,0\ny,0,1\n")
    np.savez("b.npz", File=["y", "x"], classes=["a", "b"], probs=[[0, 1], [1, 0]])
    save("c.csv", "id,a,b\ny,0,1\nx,1,0\n")
    _, ids, probs, _ = read("a.csv", "b.npz", "c.csv", ids=["imageid", "File"])
    assert ids == ["x", "y"]
    np.testing.assert_array_equal(probs, [np.eye(2)] * 3)
    assert read_labels("c.csv", save("y.csv", "key,truth\nx,a\ny,b\n"), ["key"])[0] == [1, 0]


def test_beside_a_named_id_column_id_is_a_class(save):
    assert read(save("a.csv", "text,en,id\nx,1,0\n"), ids=["text"])[:2] == (("en", "id"), ["x"])


def test_an_id_name_that_no_file_has_is_refused(save):
    with refused("--id names 'ImgId', but no file has"):
        read(logits=[save("a.csv", "ImageId,a,b\n1,0.5,2\n")], ids=["ImgId"])


def test_an_archive_may_hold_other_arrays_unless_they_may_be_its_ids():
    np.savez("a.npz", classes=CLASSES, probs=PROBS, fold=[0, 0, 1], features=np.eye(3), step=7)
    assert read("a.npz")[1] == ["0", "1", "2"]
    np.savez("a.npz", ImageId=IDS, classes=CLASSES, probs=PROBS)
    with refused("a.npz has no ids…--id ImageId"):
        read("a.npz")


def save_parquet(name, columns, index=None):
    metadata = index and {"pandas": json.dumps({"index_columns": [index]})}
    pq.write_table(pa.table(columns, metadata=metadata), name, row_group_size=2)
    return name


@pytest.mark.parametrize("numbers", [pa.float64(), pa.float32(), pa.decimal128(5, 2)], ids=str)
@pytest.mark.parametrize(
    "text", [pa.string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())], ids=str
)
def test_parquet_reads_as_the_table_does(monkeypatch, numbers, text):
    monkeypatch.setattr(parquet, "_BLOCK_CELLS", 8)
    columns = {
        name: pa.array(own).cast(numbers) for name, own in zip(CLASSES, PROBS.T, strict=True)
    }
    columns |= {"ID": pa.array(IDS, text), "note": pa.array([None, "blurred", None], text)}
    save_parquet("a.parquet", dict(reversed(columns.items())))
    classes, ids, [probs], _ = read("a.parquet")
    assert (classes, ids) == (CLASSES, IDS)
    np.testing.assert_allclose(probs, PROBS, rtol=1e-6)


def test_parquet_has_the_ids_that_pandas_stores_as_a_range(monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_CELLS", 8)
    columns = dict(zip(CLASSES, PROBS.T, strict=True))
    index = {"kind": "range", "name": "id", "start": 30, "stop": 0, "step": -10}
    assert read(save_parquet("a.parquet", columns, index))[1] == ["30", "20", "10"]
    assert read(save_parquet("a.parquet", columns, index | {"name": None}))[1] == ["0", "1", "2"]


def test_parquet_labels_may_be_whole_floats_or_missing(capsys):
    save_parquet("a.parquet", {"id": [5, 6, 7], "0": [1, 0, None], "1": [0, 1, 1]})
    save_parquet("y.parquet", {"id": [7, 6, 5], "label": [None, 0.0, 1.0], "tags": [[1], [], []]})
    assert read_labels("a.parquet", "y.parquet")[0] == [1, 0]
    assert "a.parquet, index 2: column '0' is empty or NaN" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ImageId": ["x"], "a": [1], "b": [0]}, "no id column…--id ImageId"),
        ({"a": [1], "b": [0], "c": ["0%"]}, "a.parquet: column 'c' must hold numbers"),
        ({"id": ["x"], "probs": [[0.5, 0.5]]}, "the only class is 'probs'. Give each class a"),
        ({"a": [1], "b": [0], "__index_level_0__": [4]}, "'4', but is unnamed…--id __index_"),
        ({"id": ["x", None], "a": [1, 1], "b": [0, 0]}, "a.parquet, index 1: the id is empty"),
        ({"id": [b"\xe9"], "a": [1], "b": [0]}, "a.parquet cannot be read…UTF8"),
        ({"a": [], "b": []}, "a.parquet has no rows"),
    ],
)
def test_faulty_parquet_is_refused(columns, message):
    with refused(message):
        read(save_parquet("a.parquet", columns))


def test_text_under_the_name_of_parquet_is_refused(save):
    with refused("a.parquet cannot be read as Parquet"):
        read(save("a.parquet", CLEAN))
