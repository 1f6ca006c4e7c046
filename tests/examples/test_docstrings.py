"""Every public name of Tegula's own, and of both languages, has a docstring."""

import importlib
import inspect

import pytest

MODULES = [
    *("tegula", "tegula.dropin", "tegula.explain", "tegula.primitives", "tegula.runtime", "tegula.tuning"),
    *("tegula.tilelang", "tegula.tilelang.language", "tegula.tilelang.profiler", "tegula.tilelang.testing"),
    *("tegula.triton", "tegula.triton.language", "tegula.triton.language.extra.libdevice", "tegula.triton.testing"),
]


def is_ours(value):
    defined_here = (getattr(value, "__module__", None) or "").startswith("tegula")
    return defined_here and (inspect.isfunction(value) or inspect.isclass(value))


def is_documented(value):
    """A dataclass makes up a docstring from its signature, which does not count."""
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    return bool(text) and not text.startswith(f"{value.__name__}(")


@pytest.mark.parametrize("name", MODULES)
def test_public_names_have_docstrings(name):
    module = importlib.import_module(name)
    names = getattr(module, "__all__", None) or [each for each in dir(module) if not each.startswith("_")]
    public = {each: value for each in names if is_ours(value := getattr(module, each))}
    assert module.__doc__ and public
    assert [each for each, value in public.items() if not is_documented(value)] == []
