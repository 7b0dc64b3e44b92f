"""docs/reference.md has every public name, with the signature that the code has."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

from dudley_fast.train import RECIPES

PAGE = (Path(__file__).parents[1] / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
MODULES = "", ".functional", ".models", ".metrics", ".train", ".train.data"
NOT_CALLED_BY_USERS = {"NoKnownBound", "RunError", "Pixels"}


def entries(section):
    """What stands in code type in each row's first cell."""
    cells = re.findall(r"^\| (`.*?`) \|", section, re.M)
    return [entry for cell in cells for entry in re.findall("`(.*?)`", cell)]


def as_in_the_code(module, name):
    value = reduce(getattr, name.split("."), module)
    if name in NOT_CALLED_BY_USERS or not callable(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = str(inspect.Signature(plain)).replace(repr(RECIPES["default"]), "Recipe()")
    return name + text.replace("'", '"')


@pytest.mark.parametrize("path", [f"dudley_fast{name}" for name in MODULES])
def test_the_reference_is_complete_and_true(path):
    module, written = import_module(path), entries(SECTIONS[path])
    names = [entry.partition("(")[0] for entry in written]
    public = {name for name in module.__all__ if f"{path}.{name}" not in SECTIONS}
    assert {name.partition(".")[0] for name in names} == public
    assert written == [as_in_the_code(module, name) for name in names]
