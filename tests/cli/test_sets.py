"""The flags that say which columns stand for several classes."""

import numpy as np
import pandas as pd
import pytest

from ctmc_jax._cli import main


def run(command):
    """The message with which the command failed, or `None`."""
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    return stop.value.code or None


@pytest.fixture(autouse=True)
def files(in_empty_folder, save):
    save("coarse.csv", "id,dog,cat\nx,.6,.4\n")
    save("breeds.csv", "id,pug,collie\nx,.25,.75\n")
    save("people.csv", "id,PER,O\nx,.3,.7\n")
    save("places.csv", "id,O,LOC\nx,.9,.1\n")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("coarse.csv breeds.csv --set dog=pug,collie", {"cat": 0.4, "collie": 0.45, "pug": 0.15}),
        ("people.csv places.csv --rest O --class O", {"LOC": 0.1, "O": 0.6, "PER": 0.3}),
        ("people.csv places.csv --set O=O", {"LOC": 7 / 97, "O": 63 / 97, "PER": 27 / 97}),
    ],
)
def test_a_column_stands_for_what_its_flag_says(arguments, expected):
    assert run(f"combine {arguments} -o out.csv") is None
    table = pd.read_csv("out.csv")
    assert list(table) == ["id", "prediction", "status", *expected]
    np.testing.assert_allclose(table[list(expected)], [list(expected.values())], rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("people.csv places.csv", "pass --rest O"),
        ("coarse.csv breeds.csv", "--set or --rest"),
        ("coarse.csv breeds.csv --set dog", "dog=pug,collie"),
        ("coarse.csv breeds.csv --set wolf=pug", "No file has a column"),
        ("coarse.csv breeds.csv --set dog=Pug,collie", "look alike"),
        ("coarse.csv breeds.csv --set dog=cat,pug", "0 is coarse.csv"),
        ("coarse.csv breeds.csv --set dog=pug --rest dog", "Leave one out"),
    ],
)
def test_flags_that_are_missing_or_do_not_fit_are_refused(arguments, message):
    assert message in run(f"combine {arguments}")
