"""`nodes` on tiny random models, against paths listed one by one."""

from collections import defaultdict
from statistics import mean, stdev

import pytest
import tiny
from explained import MIXED, enumerated, pair, single_rows

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*no path of .* leads from")


def by_node(nodes):
    return {node["node"]: node["value"] for node in nodes.nodes}


def through_each(paths):
    sums = defaultdict(float)
    for words, value in paths.items():
        for word in words:
            sums[word] += value
    return dict(sums)


@pytest.mark.parametrize("name", tiny.NARROW)
def test_nodes_equal_enumeration(name):
    found = by_node(pa.nodes(pair(name)))
    assert found == pytest.approx(through_each(enumerated(name)), abs=1e-8)
    assert list(found.values()) == sorted(found.values(), key=abs, reverse=True)


def test_nodes_of_a_set_count_only_its_paths():
    paths = {words: value for words, value in enumerated("gpt2").items() if "m0" in words and "1.1:k" not in words}
    nodes = pa.nodes(pair(), "through m0 avoiding 1.1:k")
    assert by_node(nodes) == pytest.approx(through_each(paths), abs=1e-8)
    assert nodes.total == pytest.approx(sum(paths.values()), abs=1e-8)


def test_split_nodes_equal_enumeration():
    found = by_node(pa.nodes(pair(), split="m1"))
    found["m1.others"] = sum(found.pop(f"m1.{i}") for i in range(2, 20))
    assert found == pytest.approx(through_each(enumerated("gpt2", 2)), abs=1e-8)


@pytest.mark.parametrize("positions", [False, True, "named"])
@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
def test_a_node_selects_its_own_paths(rule, positions):
    run = pair("qwen3/narrow", rule=rule)
    nodes = pa.nodes(run, "avoiding 0.1", positions=positions, split="m0").nodes
    for node in nodes[:4] + nodes[4 :: len(nodes) // 4]:
        assert pa.evaluate(run, f"through {node['node']} avoiding 0.1") == pytest.approx(node["value"], abs=1e-8)


def test_nodes_by_position_add_up_to_those_without():
    sums = defaultdict(float)
    for node, value in by_node(pa.nodes(pair(), positions=True)).items():
        sums[node.partition("@")[0]] += value
    assert sums == pytest.approx(through_each(enumerated("gpt2")), abs=1e-8)


def test_nodes_of_mixed_templates_are_means_with_standard_errors():
    rows = single_rows()
    for node in pa.nodes(pa.trace(tiny.model("gpt2"), **MIXED), top=3, positions=True).nodes:
        values = [pa.evaluate(row, f"through {node['node']}") for row in rows]
        assert (node["value"], node["standard_error"]) == pytest.approx((mean(values), stdev(values) / 2), abs=1e-8)


@pytest.mark.parametrize("view", ["heads", "positions", "bars"])
def test_nodes_are_drawn(view):
    nodes = pa.nodes(pair(), positions=True)
    axes = pa.render(nodes, view=view).axes[0]
    if view == "bars":
        assert [bar.get_width() for bar in axes.patches] == pytest.approx([n["value"] for n in nodes.nodes[:20]])
    else:
        assert axes.images[0].get_array().sum() == pytest.approx(sum(through_each(enumerated("gpt2")).values()))


@pytest.mark.parametrize(
    ("only", "kept"), [("1.0,m0", {"1.0:q", "1.0:k", "1.0:v", "m0"}), ("m1.0-1", {"m1.0", "m1.1"})]
)
def test_only_the_nodes_that_are_named_are_listed(only, kept):
    every = through_each(enumerated("gpt2", 2))
    assert by_node(pa.nodes(pair(), only=only)) == pytest.approx({node: every[node] for node in kept}, abs=1e-8)
    with pytest.raises(pa.PathalgError, match="leave the position out"):
        pa.nodes(pair(), only="m0@1")
