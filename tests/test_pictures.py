import io
import os
import re
import string
import sys
import xml.etree.ElementTree as ET
from functools import cache

import drawings
import graphviz
import pytest
import tiny
import tokenizers
from conftest import program

import pathalg as pa
from pathalg.model.graph import lower
from pathalg.model.kinds import HEAD, MLP, NEURON
from pathalg.model.nodes import TOK, Node, Path, Step
from pathalg.model.rules import CONTRAST
from pathalg.rendering import charts, flow, style
from pathalg.rendering.graphviz_files import laid_out
from pathalg.rendering.names import group_names
from pathalg.text import Piece, readable, visible

HOSTILE = [
    "\\",
    "\\N",
    "<s>",
    "&lt;",
    "a:b",
    "</script>",
    "<img src=x>",
    "\n",
    "\0",
    "\x1b[31m",
    '"',
    "$x^$",
    "{{data}}",
    "=1+1",
    "日本",
]


@cache
def hostile_model():
    words = {token: i for i, token in enumerate([*HOSTILE, *"abcde"])}
    return pa.load(tiny.oracle("gpt2"), tokenizer=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a")))


def hostile_run(baseline=(19,) * 15):
    return pa.trace(hostile_model(), range(15), 5, 1, baseline)


def svg_text(file):
    return ["".join(element.itertext()) for element in ET.parse(file).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(params=["dot", "the draw extra"])
def layout(request, monkeypatch):
    program("dot") if request.param == "dot" else monkeypatch.setenv("PATH", "")


@pytest.mark.usefixtures("layout")
def test_tokens_and_names_stay_text_in_a_diagram(tmp_path):
    ranking = pa.rank(hostile_run(), "tok 0.0:v", 15, positions=True)
    pa.render(ranking, tmp_path / "a.svg", names={"<b>&amp;\\N": "0.0"})
    assert {*map(visible, HOSTILE), "<b>&amp;\\N"} <= set(svg_text(tmp_path / "a.svg"))


def test_tokens_stay_text_in_plots_tables_and_csv(tmp_path):
    pa.render(pa.attention(hostile_model(), "0.0", range(15)), tmp_path / "a.svg")
    assert set(map(visible, HOSTILE[:-1])) <= set(svg_text(tmp_path / "a.svg"))
    result = pa.evaluate(hostile_run(), by="token")
    assert all(visible(token) in str(result) for token in HOSTILE)
    assert str(result).replace("\n", "").isprintable()
    assert "<img" not in result._repr_html_()
    pa.bigrams(hostile_model(), 13).save(tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith('"\'=1+1"')


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize(
    ("ending", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml"), ("dot", b"digraph")]
)
def test_every_diagram_in_every_file_type(ending, start, tmp_path):
    run = pa.trace("induction", "A B C A", "B", baseline="D B C A")
    things = [(pa.load("3x2+mlp"), None), (pa.expand("2x2"), "expansion"), (pa.rank(run, positions=True), None)]
    for thing, view in [*things, (pa.circuit(run), None), (pa.composition("induction"), None)]:
        assert isinstance(pa.render(thing, tmp_path / f"a.{ending}", view=view), graphviz.Digraph)
        assert (tmp_path / f"a.{ending}").read_bytes().startswith(start)


def test_with_no_graphviz_the_dot_file_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(pa.PathalgWarning, match=r"pathalg\[draw\]"):
        pa.render(pa.load("2x2"), tmp_path / "a.svg")
    assert os.listdir(tmp_path) == ["a.dot"]
    (tmp_path / "a.dot").write_text("my own work")
    with pytest.raises(pa.PathalgError, match="install Graphviz"):
        pa.render(pa.load("2x2"), tmp_path / "a.svg")
    assert (tmp_path / "a.dot").read_text() == "my own work"


def test_edges_show_their_sign_port_and_size():
    ranking = pa.rank(pa.trace(tiny.model("gpt2"), tiny.IDS, 3, baseline=tiny.OTHER), "0._", 6)
    lines = pa.render(ranking).source.splitlines()
    widths = []
    for row in ranking:
        (line,) = (line for line in lines if f'tooltip="tok to {row.path.steps[0]}"' in line)
        assert ("dashed" in line) == (row.value < 0)
        assert f'headport="{row.path.steps[0].port}:s"' in line
        widths.append(float(line.split("penwidth=")[1].split()[0]))
    assert widths == sorted(widths, reverse=True)
    assert widths[0] > widths[-1]


@pytest.mark.usefixtures("layout")
def test_any_punctuation_is_a_label():
    labels = [*string.punctuation, "]]", "]]>", "[]", " ]", "<!--", "&#93;"]
    dot = style.digraph("labels")
    for i, label in enumerate(labels):
        dot.node(f"n{i}", f"<<B>{style.escaped(label)}</B>>")
    assert svg_text(io.BytesIO(laid_out(dot, "svg"))) == labels


def test_bytes_are_gathered_under_their_character():
    tokens = ["caf", "é", " \\xf0\\x9f", "\\x98", "\\x80", "\\xe6\\x97", "\\xa5\\xe6", "\\x9c\\xac", "<0xC3>", "<0xA9>"]
    spans = [("caf", 0, 1), ("é", 1, 2), (" 😀", 2, 5), ("日本", 5, 8), ("é", 8, 10)]
    assert readable(tokens) == [Piece(text, range(start, stop)) for text, start, stop in spans]
    broken = ["\\x80", "\\xe6", "a", "\\x41", "\\xf0\\x9f"]
    assert [piece.text for piece in readable(broken)] == broken
    assert charts.tick_labels(["\\xc3", "\\xa9"]) == ["é 1/2", "é 2/2"]
    figure = pa.render(pa.evaluate(pa.trace("two-layer", "é", " the"), by="token"))
    assert {"1: é 1/2", "2: é 2/2"} <= {label.get_text() for label in figure.axes[0].get_yticklabels()}


def test_a_diagram_shows_the_text_as_typed(tmp_path):
    run = pa.trace("two-layer", "a café 日", " the", baseline="a café 本")
    pa.render(pa.rank(run, top=3, positions=True), tmp_path / "a.svg")
    texts = svg_text(tmp_path / "a.svg")
    assert 'baseline: "本" for "日"' in texts
    assert "日 3/3" in texts
    assert "\\x" not in "".join(texts)


def test_a_caption_can_be_left_out(cli):
    question = ["--prompt", "A B A", "--baseline", "C B A", "--target", "B", "--name", "copier=1.0"]
    commands = [
        ["render", "induction", "-o"],
        ["expand", "induction", "--draw"],
        ["composition", "induction", "--draw"],
    ]
    for command in [*commands, ["rank", "induction", *question, "--draw"]]:
        for flags in ([], ["--no-caption"]):
            assert cli(*command, "a.svg", *flags)[0] == 0
            assert ("induction" in "".join(svg_text("a.svg"))) == (not flags)
    assert "copier" in svg_text("a.svg")
    assert pa.render(pa.orders("induction", "A B"), caption=False).axes[0].get_title() == ""


def neuron_diagram(*positions):
    ends = [
        *(Node(MLP, 10).part(NEURON, index) for index in (2326, 423, 7)),
        Node(MLP, 9).part(NEURON, 2967),
        Node(MLP, 11),
    ]
    steps = [(Step(Node(MLP, 0)), Step(Node(HEAD, 9, 1), "v"), Step(end)) for end in ends]
    paths = [(Path(TOK, way, "contrast", positions or None), 2.5 - i) for i, way in enumerate(steps)]
    return flow.of_paths(lower(pa.load("12x12+mlp").shape, CONTRAST), paths, ["years"], list("abcd"), None)


@pytest.mark.parametrize("positions", [(), (1, 1, 3, 3)])
def test_neurons_are_drawn_inside_their_mlp(positions):
    flow = neuron_diagram(*positions)
    drawn = drawings.Drawn(flow.draw())
    nodes = {str(node): drawn.boxes[name] for (node, _), name in flow.ids.items()}
    enclosures = [box for name, box in drawn.boxes.items() if re.fullmatch(r"cluster.*|w\d+", name)]
    held = [{name for name, box in nodes.items() if drawings.overlap(box, enclosure)} for enclosure in enclosures]
    assert sorted(held, key=len) == [{"m9.2967"}, {"m10.2326", "m10.423", "m10.7"}]
    assert drawn.hidden(nodes.values()) == []
    assert {"m9", "m10"} <= set(svg_text(io.BytesIO(laid_out(flow.draw(), "svg"))))


@pytest.mark.parametrize("positions", [("before", "changed", "after", "between"), ("changed", "between", -1, "+1")])
def test_named_positions_are_columns_in_reading_order(positions):
    text_x = drawings.Drawn(neuron_diagram(*positions).draw()).text_x
    columns = [text_x[f"@{at}"] for at in positions]
    assert columns == sorted(set(columns))


@pytest.mark.parametrize("positions", [False, True])
def test_no_edge_passes_behind_a_node(positions):
    run = pa.trace("two-layer", "the green ship. It was a green", " ship", baseline="the small ship. It was a green")
    drawn = drawings.Drawn(pa.render(pa.rank(run, top=40, positions=positions)))
    assert len(drawn.curves) >= 40
    assert drawn.hidden([box for name, box in drawn.boxes.items() if name.startswith("n")]) == []


def test_plots_show_the_results_numbers():
    run = pa.trace(tiny.model("gpt2"), tiny.IDS, 3, baseline=tiny.OTHER)
    ranking = pa.rank(run, top=4)
    bars, values = pa.render(ranking, view="waterfall").axes[0].patches, [row.value for row in ranking]
    assert [bar.get_width() for bar in bars] == pytest.approx([*values, ranking.remainder, ranking.total])
    assert bars[2].get_x() == pytest.approx(values[0] + values[1])
    sweep = pa.patch(run, "through {}", each="head")
    grid = pa.render(sweep).axes[0].images[0].get_array()
    assert {f"{y}.{x}": grid[y, x] for y in (0, 1) for x in (0, 1)} == {k: p.effect for k, p in sweep.patches.items()}


def test_charts_put_each_number_at_its_label():
    axes = charts.layer_by_position({("l1", "$a"): 2.0, ("l0", "b$"): -1.0}, ["l0", "l1"], ["$a", "b$"], "", "").axes[0]
    assert axes.images[0].get_array().tolist() == [[None, -1.0], [2.0, None]]
    assert [label.get_text() for label in axes.get_xticklabels() + axes.get_yticklabels()] == ["$a", "b$", "l0", "l1"]
    grid = charts.layer_by_head({(3, 1): 1.0, (4, "m"): -2.0}, "").axes[0].images[0].get_array()
    assert grid.tolist() == [[None, 1.0, None], [None, None, -2.0]]
    bars = charts.paired_bars(["x", "y"], [1, -2], [3, 4], ("one", "other"), "", "").axes[0].patches
    assert [bar.get_width() for bar in sorted(bars, key=lambda bar: bar.get_y())] == [1, 3, -2, 4]


def test_the_scatter_names_every_head_of_a_small_model():
    axes = pa.render(pa.heads("two-layer"), view="scatter").axes[0]
    assert sorted(re.findall(r"1\.\d", " ".join(text.get_text() for text in axes.texts))) == [
        f"1.{h}" for h in range(8)
    ]


def test_a_deep_model_folds_and_lights_only_the_set():
    source = pa.render(pa.expand("80x4", "40.2")).source
    assert "layers L = 0 to 39" in source
    assert set(re.findall(r'BGCOLOR="#e6dcf5"[^>]*><FONT[^>]*>([^<]*)', source)) == {"tok", "40.2", "logits"}


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.dot").write_text("old")
    monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.raises(pa.PathalgError, match="No space"):
        pa.render(pa.load("2x2"), tmp_path / "a.dot")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.dot": "old"}


def test_things_display_in_a_notebook():
    paths = pa.expand("2x2")
    assert "<svg" in pa.load("2x2")._repr_svg_()
    assert paths._repr_latex_().startswith("\\begin{align*}")
    assert next(iter(paths))._repr_latex_() == "$\\mathrm{Id} \\otimes (W_{U} W_{E})$"
    assert pa.rank(hostile_run(), top=3)._repr_html_().count("<tr>") == 4


@pytest.mark.parametrize("members", ["0.0,1.1", "0.0, 1.1", "0.0 1.1", ["0.0", " L1H1"]])
def test_a_diagram_and_an_explanation_read_a_group_alike(members):
    run = pa.trace(tiny.model("gpt2"), tiny.IDS, 3, baseline=tiny.OTHER)
    assert group_names(run.graph, {"a": members}) == {"0.0": "a", "1.1": "a"}
    assert sorted(pa.explain(run, names={"a": members}).groups[0].members) == ["0.0", "1.1"]


@pytest.mark.parametrize("members", ["avoiding 0.0", "through 0.0", "... 0.0"])
def test_a_group_is_no_pattern(members):
    with pytest.raises(pa.PathalgError, match="cannot read"):
        pa.render(next(iter(pa.expand("2x2", "0.0"))), names={"a": members})


def test_a_report_says_when_names_could_not_be_its_groups():
    run = pa.trace(tiny.model("gpt2"), [5, 9, 3], 3, 4, [5, 2, 8])
    said = "only label the diagram of paths. To explain by your own groups, mend this: give the group"
    assert said in pa.report(run, top=2, names={"input": "tok"}).html
    assert said not in pa.report(run, top=2, names={"first": "0._"}).html


@pytest.mark.parametrize("rule", ["frozen", "contrast"])
def test_a_maps_rows_run_from_input_to_output(rule):
    def rows(result):
        return [label.get_text() for label in pa.render(result).axes[0].get_yticklabels()]

    run = pa.trace(tiny.model("gpt2"), [5, 9, 3], 3, 4, [5, 2, 8], rule=rule)
    assert rows(pa.nodes(run, positions=True)) == ["heads 0", "m0", "heads 1", "m1"]
    assert rows(pa.patch(run, "through {}", each="position")) == ["0._", "m0", "1._", "m1"]
    assert rows(pa.patch(run, each="position")) == ["resid_pre 0", "resid_pre 1"]
    assert sorted(rows(pa.patch(run, "through {}", each="m0.3-4"))) == ["m0.3", "m0.4"]
    grid = pa.render(pa.nodes(run)).axes[0].images[0].get_array()
    assert grid[1].tolist() == pytest.approx([pa.evaluate(run, f"through {node}") for node in ("1.0", "1.1", "m1")])


@pytest.mark.parametrize("everything", ["…", "_*"])
def test_all_paths_are_no_subset_however_they_are_spelt(everything):
    run = pa.trace(tiny.model("gpt2"), [5, 9, 3], 3, 4, [5, 2, 8])
    ranking = pa.rank(run, everything, 2)
    assert "over 196 paths; the two" in str(ranking)
    assert "of the set" not in pa.render(ranking).source
    assert "\n" not in pa.render(pa.nodes(run, everything)).axes[0].get_title()
    assert pa.render(pa.patch(run, everything, each="position")).axes[0].get_title().endswith("the residual stream")


def test_a_comparison_has_a_title_that_names_its_set():
    runs = (pa.trace(tiny.model("gpt2"), ids, 3) for ids in ([5, 9, 3], [5, 2, 8]))
    compared = pa.compare(*runs, "through 1.0", 2)
    assert pa.render(compared).axes[0].get_title() == "The largest paths of two runs\nthrough 1.0"
    assert pa.render(compared, caption=False).axes[0].get_title() == ""
