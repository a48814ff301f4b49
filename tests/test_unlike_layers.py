"""Expanding, drawing and saving a model whose layers differ from one another."""

from copy import copy
from dataclasses import replace

import pytest
import tiny

import pathalg as pa
from pathalg.analyses.weights import Folded
from pathalg.model.graph import lower
from pathalg.model.kinds import MLP, Kind
from pathalg.model.rules import CONTRAST
from pathalg.model.shape import LayerShape, Shape, heads_shape, mlp_shape
from pathalg.paths.names import parse_path
from pathalg.rendering import flow
from pathalg.rendering.graphviz_files import laid_out

MIXER = Kind("s", "mixer", "layer", "S")
EXPERT = Kind("m", "expert", "part", "M", numbers=2, mark="e")
LAYERS = (
    LayerShape(MIXER, 0, moving_ports=("",)),
    mlp_shape(0, 8),
    heads_shape(1, 2),
    replace(heads_shape(2, 3), ports=("q", "k", "v", "g")),
    LayerShape(MLP, 2, ports=("", "r"), part=EXPERT, n_parts=4, has_rest=True),
    LayerShape(MIXER, 3, moving_ports=("",)),
)
MODEL = pa.Model(Shape("hybrid", tuple((layer,) for layer in LAYERS)))
PATHS = {"tok s0 1.1:k 2.2:g m2:r": 2.0, "tok m0 2.0:v m2 s3": -1.0, "tok 1.0:q m2.e3": 0.5}


def drawn(diagram):
    return laid_out(diagram, "svg").decode()


def test_the_count_is_the_product_of_each_stages_choices():
    assert pa.expand(MODEL, rule="contrast").count() == 2 * 2 * (1 + 2 * 3) * (1 + 3 * 4) * (1 + 2) * 2
    # Under frozen, tok, s0 and m0 may cross either layer of heads, and m2 and s3 cross none.
    assert pa.expand(MODEL).count() == 3 * (1 + 2) * (1 + 3) + 2


@pytest.mark.parametrize(("rule", "symbol"), [("frozen", "s^{3}"), ("contrast", "S^{3}")])
def test_each_kind_is_printed_and_drawn(rule, symbol):
    paths = pa.expand(MODEL, rule=rule)
    assert symbol in str(paths)
    assert symbol in paths.latex(5)
    picture = drawn(pa.render(paths))
    assert all(f">{name}<" in picture for name in ("s0", "m0", "1.1", "2.2", "m2", "s3"))
    assert not any(f">{name}<" in picture for name in ("0.0", "1.2", "m1", "3.0"))


def test_a_set_is_lit_and_its_terms_are_drawn():
    paths = pa.expand(MODEL, ["tok s0 1.1:k 2.2:g m2:r", "tok m0 2.0:v m2:r s3"], rule="contrast")
    terms = drawn(pa.render(paths, view="expansion"))
    assert all(f">{word}<" in terms for word in ("s0", "2.2:g", "m2:r", "s3"))
    assert all(ports in drawn(pa.render(paths)) for ports in (">v g<", ">r<"))
    assert ">in r<" in drawn(pa.render(pa.expand(MODEL, rule="contrast")))


def test_layers_fold_only_if_they_are_built_alike():
    layers = [heads_shape(n, 2 if n < 4 else 3) for n in range(8)]
    source = pa.render(pa.Model(Shape("widening", tuple((layer,) for layer in layers)))).source
    assert "layers L = 0 to 3" in source
    assert "layers L = 4 to 7" in source


@pytest.mark.parametrize("placed", [False, True])
def test_a_circuit_shows_a_gate_and_a_router(placed):
    graph = lower(MODEL.shape, CONTRAST)
    texts = {" ".join(word + "@1" * placed for word in path.split()): value for path, value in PATHS.items()}
    paths = [(parse_path(text, graph), value) for text, value in texts.items()]
    picture = drawn(flow.of_paths(graph, paths, [], ["a", "b"], {"recurrent": "s0,s3"}).draw())
    assert all(text in picture for text in ("s0 to 1.1:k", "2.2 to m2:r", "m2.e3", "r: a router", "recurrent"))


def test_a_saved_ranking_keeps_every_layer(tmp_path):
    ranking = pa.rank(pa.trace("induction", "A B A", "B", "C", "C B A"), top=1)
    records = [{"path": path, "value": value} for path, value in PATHS.items()]
    replace(ranking, model_shape=MODEL.shape, paths=records, by_row=[]).save(tmp_path / "a.json")
    opened = pa.read(tmp_path / "a.json")
    assert [vars(layer) for layer in opened.model_shape.layers] == [vars(layer) for layer in LAYERS]
    assert [row.path for row in opened] == list(PATHS)
    assert "2.2 to m2:r" in drawn(pa.render(opened))


def with_one_wide_head_in_layer_0():
    whole = tiny.model("gpt2")
    weights = whole.weights()
    first, *others = weights.network.layers
    wide = replace(first.attention, n_heads=1, d_head=first.attention.n_heads * first.attention.d_head)
    network = replace(weights.network, layers=(replace(first, attention=wide, mlp=None), *others))
    model = copy(whole)
    model.shape, model.head_roles = network.shape("uneven"), None
    model.weights = lambda *settings: replace(weights, network=network)
    return model


def test_the_weights_are_read_by_each_layers_own_heads():
    model = with_one_wide_head_in_layer_0()
    later = [f"1.{h}" for h in range(model.n_heads)]
    scored = pa.heads(model).heads
    assert [(row["head"], row["via"]) for row in scored] == [("0.0", None), *((head, "0.0") for head in later)]
    folded = Folded(model)
    first, *others = (folded.ov((head,)).dense() for head in model.shape.heads)
    expected = [float((first @ ov).norm() / first.norm() / ov.norm()) for ov in others]
    scores = {pair["to"]: pair["score"] for pair in pa.composition(model).pairs if pair["port"] == "v"}
    assert scores == pytest.approx(dict(zip(later, expected, strict=True)))
    with pytest.raises(pa.PathalgError, match="m0"):
        pa.matrix(model, writer="m0", reader="logits")
