"""Every public function and class has an example in its docstring, and the example is true."""

import doctest
import inspect
import re

import numpy as np
import pytest
from processes import python

import cublas_grouped as cg
from cublas_grouped import compat, integrations

NAMES = {"np": np, "cg": cg, "compat": compat, "integrations": integrations}


def public_names():
    """Yields the name of each public function, class and method, as an example would spell it."""
    for prefix in "cg", "compat", "integrations":
        for name in NAMES[prefix].__all__:
            value = getattr(NAMES[prefix], name)
            if inspect.isclass(value) and issubclass(value, Exception):
                continue
            yield f"{prefix}.{name}"
            for method in vars(value) if inspect.isclass(value) else ():
                if not method.startswith("_") and callable(getattr(value, method)):
                    yield f"{prefix}.{name}.{method}"


def example_of(name):
    prefix, *attributes = name.split(".")
    value = NAMES[prefix]
    for attribute in attributes:
        value = getattr(value, attribute)
    return doctest.DocTestParser().get_doctest(value.__doc__, dict(NAMES), name, None, 0)


def check(name):
    report = []
    results = doctest.DocTestRunner(verbose=False).run(example_of(name), out=report.append)
    assert results.attempted, f"{name} has no example"
    assert not results.failed, "".join(report)


@pytest.mark.slow
def test_the_example_of_the_distributed_layer():
    """It makes the default process group, and so gets a process of its own."""
    pytest.importorskip("torch", "2.11")
    python(
        f"from {__name__} import NAMES, check; from cublas_grouped import distributed; "
        "NAMES['distributed'] = distributed; check('distributed.moe')"
    )


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("pyg" in name)) for name in public_names()],
)
def test_the_example(name):
    for example in example_of(name).examples:
        for module in re.findall(r"^(?:import|from) (\w+)", example.source):
            pytest.importorskip(module)
    if name == "integrations.patch_pyg":  # which would change PyG for later tests
        python(f"from {__name__} import check; check({name!r})")
    else:
        check(name)
