import dataclasses

import jax
import pytest

import ctmc_jax as cj
from ctmc_jax._cli import main


def check(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["check"])
    return stopped.value.code, capsys.readouterr().out


def test_check_names_the_machine_and_passes(capsys):
    code, printed = check(capsys)
    assert code == 0 and "Every answer is right" in printed
    for expected in f"jax {jax.__version__}", jax.devices()[0].device_kind, "Executor", "Dense LU":
        assert expected in printed


@pytest.mark.kernel
def test_check_fails_on_a_wrong_answer(capsys, monkeypatch):
    def spoilt(*arguments, solve=cj.hitting_times, **options):
        result = solve(*arguments, **options)
        return dataclasses.replace(result, times=1.001 * result.times)

    monkeypatch.setattr(cj, "hitting_times", spoilt)
    code, printed = check(capsys)
    wrong = [line for line in printed.splitlines() if "WRONG" in line]
    assert code == 1 and len(wrong) == 1 and wrong[0].startswith("hitting times")
