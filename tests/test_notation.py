from itertools import islice

import networkx as nx
import pytest
import slow
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import pathalg as pa

RULES = ["frozen", "gate", "contrast"]


@pytest.mark.parametrize(
    ("shape", "rule", "pattern", "count"),
    [
        ("0x0", "frozen", None, 1),
        ("2x2", "frozen", None, 9),
        ("12x12+mlp", "gate", None, 26**12),
        ("12x12+mlp", "contrast", None, 74**12),
        ("12x12", "frozen", "order 3", 220 * 12**3),
        ("12x12", "frozen", "... head ...", 13**12 - 1),
        ("80x64+mlp", "contrast", None, 386**80),
    ],
)
def test_counts_are_the_closed_forms(shape, rule, pattern, count):
    assert pa.expand(shape, pattern, rule=rule).count() == count


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
@given(data=st.data())
def test_a_set_is_the_paths_that_match_it(name, rule, data):
    model, pattern = tiny.model(name), data.draw(slow.patterns(rule))
    paths, every = pa.expand(model, pattern, rule=rule), slow.every_path(model, rule)
    expected = {path for path in every if slow.matches(pattern, path)}
    listed = list(paths)
    assert set(listed) == expected
    assert paths.count() == len(listed) == len(expected)
    assert [path.order for path in listed] == sorted(path.order for path in listed)
    assert all((path in paths) == (path in expected) for path in every[::7])


@given(slow.patterns("contrast"), slow.patterns("contrast"), slow.patterns("contrast"))
def test_operators_are_those_of_sets(a, b, c):
    a, b, c = (pa.expand("2x2+mlp", pattern, rule="contrast") for pattern in (a, b, c))
    assert set(a | b) == set(a) | set(b)
    assert set(a & b & c) == set(a) & set(b) & set(c)
    assert set(a - b - c) == set(a) - set(b) - set(c)
    assert set(a - (b - c)) == set(a) - (set(b) - set(c))


@pytest.mark.parametrize("rule", RULES)
def test_a_printed_path_selects_itself(rule):
    model = tiny.model("gpt2")
    for path in slow.every_path(model, rule):
        assert list(pa.expand(model, str(path), rule=rule)) == [path]


@pytest.mark.parametrize(
    ("one", "other"),
    [("L9H9", "9.9"), ("a9.h9", "9.9"), ("", "..."), ("through 9.9", "... 9.9 ..."), ("9-11._", "9._,10._,11._")],
)
def test_spellings_agree(one, other):
    a, b = pa.expand("12x12", one), pa.expand("12x12", other)
    assert a
    assert not (a - b) | (b - a)


def test_heads_are_not_numbers_and_layers_sort_as_numbers():
    assert "tok 9.10" not in pa.expand("12x12", "9.1")
    assert list(pa.expand("12x1", "order 1")) == [f"tok {layer}.0" for layer in range(12)]
    assert list(islice(pa.expand("80x64", "order 80"), 1)) == ["tok " + " ".join(f"{i}.0" for i in range(80))]


def test_a_position_keeps_no_path_out_of_a_count():
    through = pa.expand("2x2", "through 0.1")
    assert set(through - "through 0.1@5") == set(pa.expand("2x2", "through 0.1@5")) == set(through)
    assert pa.expand("2x2", "avoiding 0.1@5").count() == 9
    assert set(through - "avoiding 0.1@5") == set(through)


def test_the_graph_is_frozen_and_small():
    graph = pa.load("12x12+mlp").graph("contrast")
    assert nx.is_frozen(graph)
    assert graph.number_of_edges() == 12 * (12 * 4 + 2 + 2) + 2


def test_an_error_points_at_its_place():
    with pytest.raises(pa.PathalgError) as caught:
        pa.expand("12x12+mlp", "tok 9.12 m10")
    assert str(caught.value) == "tok 9.12 m10\n    ^^^^ no head 9.12: 12x12+mlp has heads 0.0 to 11.11"


@pytest.mark.parametrize(
    ("pattern", "says"),
    [
        ("m0", "no MLPs"),
        ("0.0 -> 1.1", "arrows"),
        ("0.0, 1.1", "without spaces"),
        ("through", "needs one word"),
        ("through ^1.1", "avoiding"),
        ("order 2-1", "backward"),
        ("pos", "no source"),
        ("1.*", "cannot read"),
        ("through 0.0 1.1", "comes last"),
        ("1.1@", "position"),
    ],
)
def test_a_slip_is_an_error(pattern, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.expand("2x2", pattern)


def test_a_port_that_only_contrast_has_chooses_that_rule_unless_another_is_given():
    assert list(pa.expand("2x2", "tok 0.0:v 1.1:k")) == ["tok 0.0:v 1.1:k"]
    with pytest.raises(pa.PathalgError, match="contrast"):
        pa.expand("2x2", "1.1:q", rule="frozen")


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*"0129._-,:@*+?^ mbqL\0é", "...", "through ", "order ", "head", "tok"])).map("".join))
def test_any_text_gives_a_set_or_our_own_error(text):
    try:
        paths = pa.expand("3x3+mlp", text, rule="contrast")
    except pa.PathalgError as error:
        assert "^" in str(error)
    else:
        assert 0 <= paths.count() <= 20**3


def test_a_recorded_mlp_stands_for_every_gate_path_that_leads_into_it():
    (path,) = pa.expand("2x2+mlp", "m1")
    assert pa.expand("2x2+mlp", path, rule="gate").count() == 3 * 2 * 3


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "qwen3/narrow"])
def test_a_frozen_path_has_the_same_value_under_gate(name, positions):
    frozen, gate = (pa.trace(tiny.model(name), [5, 9, 3], 3, rule=rule) for rule in ("frozen", "gate"))
    for row in pa.rank(frozen, "tok,mlp 1.0?", positions=positions):
        assert pa.evaluate(gate, row) == pytest.approx(row.value)


def test_a_frozen_path_is_in_a_contrast_set_as_the_one_path_that_it_stands_for():
    by_value = pa.expand("2x2+mlp", "avoiding 0.1,head:q,head:k", rule="contrast")
    inside = [str(path) for path in pa.expand("2x2+mlp", "order 0-1") if path in by_value]
    assert inside == ["tok", "tok 0.0", "tok 1.0", "tok 1.1"]


def test_set_operations_nest_to_any_depth():
    every = pa.expand("2x2")
    left = right = pa.expand("2x2", "order 1")
    for _ in range(1500):
        left, right = (left | "0.0 1.1") - "0.1", every - right
    assert [str(path) for path in left] == ["tok 0.0", "tok 1.0", "tok 1.1", "tok 0.0 1.1"]
    assert [str(path) for path in right] == ["tok 0.0", "tok 0.1", "tok 1.0", "tok 1.1"]
