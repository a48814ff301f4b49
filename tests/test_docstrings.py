"""Every public function and result has a docstring to work from, and its example runs."""

import dataclasses
import doctest
import inspect
import re
import runpy

import pytest
from conftest import ROOT, hub_model

import pathalg as pa

REFERENCE = runpy.run_path(str(ROOT / "docs" / "rebuild.py"))
sections, members = REFERENCE["sections"], REFERENCE["members"]
CLASSES = {kind.__name__: kind for kind in REFERENCE["CLASSES"]}
FUNCTIONS = {name: getattr(pa, name) for name in pa.__all__ if inspect.isfunction(getattr(pa, name))}
FUNCTIONS |= {
    f"{name}.{member}": getattr(kind, member)
    for name, kind in CLASSES.items()
    for member in members(kind)
    if member in vars(kind) and inspect.isfunction(getattr(kind, member))
}
EXAMPLES = {name: doc for name, each in (FUNCTIONS | CLASSES).items() if ">>>" in (doc := each.__doc__ or "")}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_describes_and_types_each_parameter(name):
    signature, described = inspect.signature(FUNCTIONS[name]), sections(FUNCTIONS[name])
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    assert described["Summary"]
    assert list(described["Args"]) == [parameter.name for parameter in parameters]
    for parameter in parameters:
        assert parameter.annotation is not parameter.empty
        assert not re.search(r"\bAny\b(?!\])", str(parameter.annotation))  # but for the values of a dict
    if "." not in name:
        assert described["Returns"] or signature.return_annotation == "None"
        assert name in EXAMPLES


@pytest.mark.parametrize("name", CLASSES)
def test_a_result_describes_each_attribute(name):
    assert [member for member, description in members(CLASSES[name]).items() if not description] == []
    if dataclasses.is_dataclass(kind := CLASSES[name]):
        assert set(members(kind)) <= {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
    assert name in EXAMPLES


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if 'pa.trace("gpt2"' in EXAMPLES[name] or 'pa.neuron("gpt2"' in EXAMPLES[name]:
        hub_model("gpt2")
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"pa": pa}, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
