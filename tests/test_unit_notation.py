"""Neurons and features in patterns, counts, terms and diagrams."""

import re
from itertools import product

import pytest
import tiny
import torch
import transformers
from dictionary_files import write_sae
from drawings import Drawn, overlap
from test_symbolic import dense

import pathalg as pa
from pathalg.rendering.style import GROUPS

HEADS = [[f"{layer}.{head}:{port}" for head in (0, 1) for port in "qkv"] for layer in (0, 1)]
NEURONS = [f"m0.{i}" for i in range(20)]
F0, F1 = ([f"f{layer}.{unit}" for unit in (0, 1, 2, "rest")] for layer in (0, 1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """f0 is on the stream after layer 0, and f1 across m1."""
    folder = tmp_path_factory.mktemp("dictionaries")
    sites = enumerate(["resid_post", "transcoder"])
    return pa.load(tiny.model("gpt2"), features=[write_sae(folder / site, n, site, 24, 3, n) for n, site in sites])


def every_path(m0=("m0",), stream=("",), m1=("m1",)):
    stages = [["tok"], ["", *HEADS[0]], ["", *m0], stream, ["", *HEADS[1]], ["", *m1]]
    return [" ".join(filter(None, words)) for words in product(*stages)]


@pytest.mark.parametrize(
    ("pattern", "split", "units", "expression"),
    [
        ("...", "m0", {"m0": NEURONS}, ".*"),
        ("through m0", "m0", {"m0": NEURONS}, r".* m0\..*"),
        ("tok m0.7 ...", None, {"m0": NEURONS}, r"tok m0\.7( .*)?"),
        ("... m0.3-11 1._:q avoiding m0.5", None, {"m0": NEURONS}, r".* m0\.([346-9]|1[01]) 1\..:q"),
        ("tok _ _", "f0", {"stream": F0}, r"tok( f0\S+)? [^f]\S+( f0\S+)? [^f]\S+( f0\S+)?"),
        ("... m0 1.1:v", "f0", {"stream": F0}, r".* m0 f0\S+ 1\.1:v"),
        ("through f0._", None, {"stream": F0}, r".* f0\.\d.*"),
        ("tok f0.1,f0.rest m1", None, {"stream": F0}, r"tok f0\.(1|rest) m1"),
        ("... m1 order 1", "f1", {"m1": F1}, r"[^:]*:[^:]* f1\S+"),
        ("through f0-1.2 avoiding f1.rest", None, {"stream": F0, "m1": F1}, r"(?!.*f1\.rest).* f\d\.2.*"),
    ],
)
def test_a_split_set_counts_lists_and_holds_what_a_regular_expression_finds(model, pattern, split, units, expression):
    paths, everything = pa.expand(model, pattern, rule="contrast", split=split), every_path(**units)
    expected = {path for path in everything if re.fullmatch(expression, path)}
    assert sorted(map(str, paths)) == sorted(expected)
    assert paths.count() == len(expected) > 0
    assert [path for path in everything[::7] if (path in paths) != (path in expected)] == []
    for path in sorted(expected)[:: len(expected) // 4 + 1]:
        assert list(pa.expand(model, path, rule="contrast")) == [path]


def test_a_path_that_leaves_a_split_layer_whole_is_no_one_path_of_the_set(model):
    assert "tok m0" not in pa.expand(model, rule="contrast", split="m0")
    assert "tok m0" not in pa.expand(model, rule="contrast", split="f0")
    assert "tok m0.3 f0.1" in pa.expand(model, "tok m0", rule="contrast")


def test_sets_combine_across_splits(model):
    def paths(pattern):
        return pa.expand(model, pattern, rule="contrast")

    assert set(map(str, paths("tok m0") - paths("tok m0.1-19"))) == {"tok m0.0"}
    assert set(map(str, paths("tok m0.4 ...") & paths("tok m0 f1.2"))) == {"tok m0.4 f1.2"}
    assert set(map(str, paths("tok m1") | "tok f0.1")) == {"tok f0.1", *(f"tok {f} m1" for f in F0)}


def test_a_list_of_sets_keeps_their_splits(model):
    split = pa.expand(model, "tok m0", rule="contrast", split="m0")
    assert set(map(str, pa.expand(model, [split, "tok"], rule="contrast"))) == {"tok", *(f"tok {n}" for n in NEURONS)}


def test_under_frozen_neurons_and_the_bias_are_sources(model):
    assert set(map(str, pa.expand(model, "m0._"))) == {*NEURONS, "m0.bias"}
    assert set(map(str, pa.expand(model, "m0", split="mlp"))) == {*NEURONS, "m0.bias"}
    assert pa.expand(model, "m0-1.0-9 ...").count() == 10 * 3 + 10


def test_loading_a_dictionary_changes_no_unsplit_output(model):
    for rule in ("frozen", "gate", "contrast"):
        assert str(pa.expand(model, rule=rule)) == str(pa.expand(tiny.model("gpt2"), rule=rule))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("tok m1.20", "tok m1.20\n    ^^^^^ no neuron m1.20: "),
        ("tok m0.9-3", "    ^^^^^^ this range runs backward: write 3-9"),
        ("m0.3:q", "    ^^ m0.3 has no ports"),
        ("m0.bias", "^^^^^^^ under the contrast rule the neurons leave nothing over"),
        ("f1.3", "^^^^ no feature f1.3: the dictionary has features 0 to 2"),
        ("f2.0", "no dictionary for f2.0: those loaded are f0, f1"),
        ("m1.0,f1.0", "its neurons or its features, but not both"),
    ],
)
def test_a_slip_is_an_error(model, pattern, message):
    with pytest.raises(pa.PathalgError, match=re.escape(message)):
        pa.expand(model, pattern, rule="contrast")


def test_features_need_a_dictionary_and_a_baseline(model):
    with pytest.raises(pa.PathalgError, match="load one with --features"):
        pa.expand(tiny.model("gpt2"), split="features", rule="contrast")
    with pytest.raises(pa.PathalgError, match="need the contrast rule"):
        pa.rank(pa.trace(model, [1, 2], 3), split="f0")


def test_the_factored_form_multiplies_out_to_the_terms(model):
    paths, drawn = pa.expand(model, "through m0.2-4,f1.1-2 avoiding 0._,f0.0,m0.9-19", rule="contrast"), {}

    def matrix(symbol):
        if match := re.fullmatch(r"(.*\.)(\d+)-(\d+)", str(symbol.name if hasattr(symbol, "name") else symbol)):
            return sum(matrix(f"{match[1]}{i}") for i in range(int(match[2]), int(match[3]) + 1))
        return drawn.setdefault(getattr(symbol, "name", symbol), torch.randn(2, 2, dtype=torch.float64))

    sizes = {"n_pos": 1, "d_model": 2, "d_vocab": 2}
    torch.testing.assert_close(dense(paths.factored.doit(), matrix, sizes), dense(paths.expr, matrix, sizes))


def test_terms_as_text_and_as_latex(model):
    paths = pa.expand(model, "tok m0.5-6 f0.rest", rule="contrast")
    assert "T = U F^{0.rest} M^{0.5-6} E" in str(paths)
    assert "tok m0.6 f0.rest  U F^{0.rest} M^{0.6} E" in str(paths)
    assert r"U F^{0.\text{rest}} M^{0.5\text{-}6} E" in paths.latex()


def test_a_deep_split_model_is_written_once_for_every_layer(tmp_path):
    transformers.GPT2Config(n_layer=12, n_head=25, n_embd=1600).save_pretrained(tmp_path)
    paths = pa.expand(tmp_path, rule="contrast", split="mlp")
    assert paths.count() == (76 * 6401) ** 12
    assert "Π_{L=11…0} [(Id + M^{L.0-6399})" in str(paths)
    assert r"\prod_{L=11}^{0} [(\mathrm{Id} + M^{L.0\text{-}6399})" in paths.latex()


@pytest.mark.filterwarnings("ignore:.*reconstruction error")
@pytest.mark.parametrize("positions", [False, True])
def test_units_are_drawn_inside_their_layer(model, positions):
    run = pa.trace(model, [5, 9, 3], 3, 4, [5, 2, 8])
    ranking = pa.rank(run, "through m0 through m1", 8, split=["m0", "features"], positions=positions)
    diagram = pa.render(ranking)
    boxes = Drawn(diagram).boxes
    frames = [box for name, box in boxes.items() if re.fullmatch(r"cluster.*|w\d+", name)]
    units = re.findall(r"^\s*(n\d+) \[.*tooltip=\"?[mf]\d\.", diagram.source, re.M)
    assert len(units) >= 3
    assert all(sum(overlap(boxes[unit], frame) for frame in frames) == 1 for unit in units)


def test_a_group_may_name_ranges_of_neurons_and_whole_layers(model):
    def colours(names):
        source = pa.render(ranking, names=names).source
        found = re.findall(r'BGCOLOR="([^"]+)".*tooltip="?(m0\.\d+)', source, re.I)
        return {node for colour, node in found if colour == GROUPS[0]}

    ranking = pa.rank(pa.trace(tiny.model("gpt2"), [5, 9, 3], 3, 4, [5, 2, 8]), "tok m0.0-5")
    assert colours({"a": "m0.1,m0.3-4"}) == {"m0.1", "m0.3", "m0.4"}
    assert colours({"a": "m0"}) == colours({"a": "m0._"}) == set(NEURONS[:6])


def test_a_caption_tells_the_whole_change_from_a_sets_sum():
    ids, other = [5, 9, 3], [5, 2, 8]
    change = (tiny.logits("gpt2", ids) - tiny.logits("gpt2", other))[-1]
    ranking = pa.rank(pa.trace(tiny.model("gpt2"), ids, 3, 4, other), "through m0.0-9", 3)
    text = re.sub(r"(<[^<>]*>|\s)+", " ", pa.render(ranking).source)
    assert f": {change[3] - change[4]:+.2f}" in text
    assert f"m0.0-9&#x27;: {ranking.total:+.2f} its top 3 paths" in text
