"""The public names, arguments and flags, as `interface.txt` pins them."""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer.main

import ctmc_jax as cj
from ctmc_jax import nn
from ctmc_jax._cli import app


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in kind)
        return
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [base for base in kind.__mro__ if base.__module__.startswith("ctmc_jax")]
    if kind in (cj.Coverage, cj.EdgeList, nn.Ensemble):  # The others are results.
        yield f"{name}{signature(kind.__init__)}"
    for attribute in sorted({*fields, *(key for base in own for key in vars(base))}):
        if attribute == "__call__" or not attribute.startswith("_"):
            value = getattr(kind, attribute, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{attribute}{signature(value) if is_method else ''}"


def interface():
    for prefix, module in (("cj", cj), ("nn", nn)):
        for name in module.__all__:
            value, name = getattr(module, name), f"{prefix}.{name}"
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield f"{name}{signature(value) if callable(value) else ''}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"ctmc-jax {name} {flag}" for each in command.params for flag in each.opts)


def test_the_interface_is_the_pinned_one():
    pinned = Path(__file__).with_name("interface.txt").read_text(encoding="utf-8")
    assert list(interface()) == pinned.splitlines()


def test_the_api_page_lists_every_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in [*cj.__all__, *nn.__all__] if f"`{name}`" not in page] == []
