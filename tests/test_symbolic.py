import re
import subprocess
from dataclasses import replace
from itertools import islice

import pytest
import slow
import sympy
import tiny
import torch
from conftest import program
from hypothesis import given
from hypothesis import strategies as st

import pathalg as pa
from pathalg.layers.norm import NormMap
from pathalg.model.graph import lower
from pathalg.model.kinds import HEAD, MLP, Kind
from pathalg.model.nodes import Node
from pathalg.model.rules import RULES
from pathalg.model.shape import LayerShape, Shape, heads_shape, mlp_shape
from pathalg.paths import lattice
from pathalg.paths.listing import Listing
from pathalg.paths.selection import select
from pathalg.symbolic.factored import equations, factored
from pathalg.symbolic.printers import TEXT
from pathalg.symbolic.scores import pair_term

IDS, OTHER = tiny.IDS[:4], tiny.OTHER[:4]


def dense(expr, matrices, sizes):
    """An expression with matrices substituted, multiplied out by torch."""
    if isinstance(expr, sympy.MatrixSymbol):
        return matrices(expr)
    if isinstance(expr, sympy.Identity | sympy.ZeroMatrix):
        rows, columns = (int(side.subs({s: sizes[s.name] for s in side.free_symbols})) for side in expr.shape)
        return torch.eye(rows, columns, dtype=torch.float64) * isinstance(expr, sympy.Identity)
    first, *rest = (dense(arg, matrices, sizes) for arg in expr.args)
    operation = {"MatAdd": torch.add, "MatMul": torch.matmul, "KroneckerProduct": torch.kron}.get(type(expr).__name__)
    for other in rest:
        first = operation(first.contiguous(), other.contiguous())
    return first.T if isinstance(expr, sympy.Transpose) else first


def run_matrices(model, run):
    """A run's matrices by name. Under `frozen` they come from transformers' own weights and patterns."""
    hf, trace, n = tiny.oracle("gpt2"), next(run.executor.batches(all_slots=True)), len(IDS)
    final_norm = NormMap.at(trace.network.norm, trace.last, trace.graph.rule)
    centre, eye = torch.eye(24).double() - 1 / 24, torch.eye(n).double()
    W_U = hf.lm_head.weight.double() * hf.transformer.ln_f.weight.double() @ centre
    basis = torch.eye(n * 24).double().view(-1, 1, n, 24)
    found = {"W_E": hf.transformer.wte.weight.double().T, "W_U": W_U}
    found["E"] = torch.kron(eye, found["W_E"].contiguous())
    found["U"] = (final_norm(basis) @ hf.lm_head.weight.double().T).flatten(1).T
    one_hot = torch.eye(20).double()
    found["t"] = (one_hot[IDS] - one_hot[OTHER] * (run.rule == "contrast")).view(-1, 1)
    for source, vector in slow.source_vectors(trace).items():
        name = {"pos": "p", "bm": "b_M"}.get(source.kind.letter, source.kind.letter)
        found[name if not source.kind.numbers else f"{name}^{source.layer}"] = vector.reshape(-1, 1)
    output = hf(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    for step, apply in slow.step_maps(trace).items():
        node = step.node
        found[f"{step.port.upper()}^{node}" if step.port else f"M^{node.layer}"] = apply(basis).flatten(1).T
        if node.is_head:
            block, rows = hf.transformer.h[node.layer], slice(12 * node.index, 12 * node.index + 12)
            scale = (output.hidden_states[node.layer][0].var(-1, unbiased=False) + 1e-5).rsqrt()
            found[f"A^{node}"] = (output.attentions[node.layer][0, node.index] * scale).double()
            W_V = block.ln_1.weight[:, None] * block.attn.c_attn.weight[:, 48:][:, rows]
            found[f"W_OV^{node}"] = (W_V @ block.attn.c_proj.weight[rows]).double().T @ centre
    return found, float(final_norm.scale[0, -1]) if run.rule == "frozen" else 1


@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
def test_a_term_with_the_runs_matrices_is_its_value(rule):
    model = tiny.model("gpt2")
    run = pa.trace(model, IDS, 3, baseline=OTHER, rule=rule, measure="logit")
    found, outside = run_matrices(model, run)
    for path in [p for p in slow.every_path(model, rule) if str(p) != "bU"][::3]:
        term = dense(pa.expand(model, path, rule=rule).expr, lambda s: found[s.name], {"n_pos": len(IDS)})
        logits = (term @ found["t"] if rule == "contrast" else term).view(len(IDS), 20)
        assert float(logits[-1, 3]) * outside == pytest.approx(pa.evaluate(run, path), abs=1e-5)


@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
@given(data=st.data())
def test_the_factored_form_multiplies_out_to_the_terms(rule, data):
    paths = pa.expand(tiny.model("gpt2"), data.draw(slow.patterns(rule)), rule=rule)
    sizes, drawn = {"n_pos": 2, "d_model": 3, "d_vocab": 2}, {}
    torch.manual_seed(0)

    def random(symbol):
        shape = [int(side.subs({s: sizes[s.name] for s in side.free_symbols})) for side in symbol.shape]
        return drawn.setdefault(symbol.name, torch.randn(shape, dtype=torch.float64))

    written_out = paths.factored.doit() if type(paths.factored).__name__ == "Where" else paths.factored
    assert torch.allclose(dense(written_out, random, sizes), dense(paths.expr, random, sizes))


def test_a_score_term_is_evaluated_as_the_docs_say():
    state, _ = tiny.lens()
    settings = {"normalization_type": None, "positional_embedding_type": "shortformer"}
    model = tiny.load_lens(**settings)
    found = {"W_E": state["embed.W_E"].T, "W_pos": state["pos_embed.W_pos"][:4].T}
    found["W_QK^1.1"] = state["blocks.1.attn.W_Q"][1] @ state["blocks.1.attn.W_K"][1].T / 2
    for h in range(2):
        found[f"A^0.{h}"] = pa.attention(model, f"0.{h}", IDS).pattern
        found[f"W_OV^0.{h}"] = (state["blocks.0.attn.W_V"][h] @ state["blocks.0.attn.W_O"][h]).T
    paths, t = {str(p): p for p in pa.expand("1x2")}, torch.eye(20).double()[IDS]
    pairs = [pair for pair in pa.scores(model, "1.1", IDS, key=1).pairs if "pos" not in (pair["query"], pair["key"])]
    assert len(pairs) == 9
    for pair in pairs:
        term = pair_term(Node(HEAD, 1, 1), paths[pair["query"]], paths[pair["key"]])
        A_q, A_k, W = (dense(factor, lambda s: found[s.name], {"n_pos": 4}) for factor in term.args)
        assert float((A_q @ t @ W @ t.T @ A_k.T)[3, 1]) == pytest.approx(pair["value"], abs=1e-9)


def test_two_layers_print_as_in_the_paper():
    text = str(pa.expand("2x2"))
    assert text.index("direct path") < text.index("\nheads") < text.index("virtual heads")
    assert "(A^{1.0} A^{0.1}) ⊗ (W_U W_OV^{1.0} W_OV^{0.1} W_E)" in text


def test_a_huge_set_prints_short():
    text = str(pa.expand("12x12+mlp", rule="contrast"))
    assert all(
        part in text for part in ("2.7e22 paths", "Π_{L=11…0} [(Id + M^{L})", "Σ_{h∈L.0-11} Q^{h}", "Narrow the set")
    )
    assert len(text.splitlines()) < 30
    assert max(map(len, text.splitlines())) <= 80


def written_for_each_layer(folded):
    """Folded equations with every L put in, by reading them as a person would."""

    def at(text, layer):
        text = re.sub(r"x_\{(\d*)L([+-]\d+)?\}", lambda m: f"x_{int(m[1] or 1) * layer + int(m[2] or 0)}", text)
        return re.sub(r"\(L([+-]\d+)\)|L", lambda m: str(layer + int(m[1] or 0)), text)

    def product(match):
        return " ".join(at(match[3], layer) for layer in range(int(match[1]), int(match[2]) - 1, -1))

    for line in folded:
        equation, _, layers = re.sub(r"Π_\{L=(\d+)…(\d+)\} \[(.*?)\]", product, line).partition("  for L = ")
        first, last = map(int, layers.split("…")) if layers else (0, 0)
        yield from (at(equation, layer) for layer in range(last, first + 1))


@pytest.mark.parametrize("rule", ["frozen", "contrast"])
@pytest.mark.parametrize("pattern", ["...", "through 4.1", "order 1-2", "avoiding 7.0,m3", "... 2.0 ... 10._"])
def test_the_folded_form_written_out_is_the_factored_form(pattern, rule):
    form = pa.expand("12x4+mlp", pattern, rule=rule).factored
    folded, plain = ([" ".join(line) for line in equations(TEXT, form, folds)] for folds in (True, False))
    assert sorted(written_for_each_layer(folded)) == sorted(plain)
    assert len("".join(folded)) < len("".join(plain))


def test_a_huge_sets_examples_are_its_shortest_terms():
    text = str(pa.expand("12x12+mlp", "through 8.6", rule="gate"))
    examples = [line.split("  ")[1] for line in text.splitlines() if line.startswith("  tok")]
    assert (len(examples), examples[0], max(len(path.split()) for path in examples)) == (10, "tok 8.6", 4)


def test_latex_always_has_the_factored_form():
    assert "(\\mathrm{Id} + A^{1.0} \\otimes W_{OV}^{1.0} + " in pa.expand("2x2").latex()
    assert "\\prod_{L=4}^{0}" in pa.expand("5x2").latex()


def test_latex_compiles_and_fits_the_page(tmp_path):
    sets = [
        pa.expand("0x0"),
        pa.expand("2x2"),
        pa.expand("2x2", "1.0 0.0"),
        pa.expand("3x4"),
        pa.expand("80x64+mlp", rule="gate"),
        pa.expand(tiny.model("gpt2/deep"), "through 1.1", rule="gate"),
        pa.expand("12x12+mlp", "order 1-2", rule="contrast"),
        mixed("contrast", "through m1.e3,m1:r"),
        mixed("frozen", "through m1.e3"),
    ]
    body = [paths.latex() for paths in sets] + [f"${pair['latex']}$\n" for pair in pa.scores("two-layer", "1.0").pairs]
    body += [next(iter(sets[1]))._repr_latex_(), f"\\[{sympy.latex(pa.expand('3x2+mlp').factored)}\\]"]
    document = "\\documentclass{article}\\usepackage{amsmath}\\begin{document}\n" + "\n".join(body) + "\\end{document}"
    (tmp_path / "a.tex").write_text(document)
    done = subprocess.run(
        [program("pdflatex"), "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Overfull \\hbox" not in done.stdout


def test_a_pattern_with_paths_only_under_contrast_is_expanded_under_it():
    paths = pa.expand("2x2+mlp", "tok m0 1.1:v")
    assert (paths.rule, [str(path) for path in paths]) == ("contrast", ["tok m0 1.1:v"])
    assert not pa.expand("2x2+mlp", "tok m0 1.1:v", rule="frozen")


@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
@pytest.mark.parametrize(("shape", "pattern"), [("2x2", "..."), ("2x1+mlp", "..."), ("3x1", "order 1-2")])
def test_sympy_finds_the_factored_form_equal_to_the_terms(shape, pattern, rule):
    paths = pa.expand(shape, pattern, rule=rule)
    assert (paths.factored.doit() - paths.expr).expand().is_ZeroMatrix
    assert (sympy.MatAdd(*(path.expr for path in paths)) - paths.expr).is_ZeroMatrix
    assert not (paths.factored.doit() - (paths - "through 0.0").expr).expand().is_ZeroMatrix


@pytest.mark.parametrize(
    ("rule", "name", "node"), [("frozen", "A^0.1", "0.1"), ("frozen", "m^0", "m0"), ("gate", "M^0", "m0")]
)
def test_a_matrix_set_to_zero_takes_out_the_paths_through_it(rule, name, node):
    paths = pa.expand("2x2+mlp", rule=rule)
    shape = next(symbol.shape for symbol in paths.expr.free_symbols if symbol.name == name)
    symbol, rest = sympy.MatrixSymbol(name, *shape), (paths - f"through {node}").expr
    for zero in (0, sympy.ZeroMatrix(*shape)):
        assert paths.expr.subs(symbol, zero).doit() == rest.doit()
    assert (paths.factored.subs(symbol, 0).doit() - rest).expand().is_ZeroMatrix


def test_only_composition_through_values_makes_a_virtual_head():
    for pattern, virtual in [("0.0:v 1.0:v", True), ("0.0:v 1.0:k", False), ("0.0:v m0 1.0:v", False)]:
        paths = pa.expand("2x2+mlp", pattern, rule="contrast")
        assert ["virtual heads" in text for text in (str(paths), paths.latex())] == [virtual, virtual]


@pytest.mark.parametrize("rule", ["frozen", "contrast"])
@pytest.mark.parametrize("pattern", ["...", "1._", "1.2-3", "through 1.1-4 avoiding 0.2", "0.0-3,0.4 ... 2.1-5:v"])
def test_heads_joined_in_ranges_print_and_count_as_single_ones_do(pattern, rule):
    paths = pa.expand("3x6+mlp", pattern, rule=rule)
    assert equations(TEXT, factored(paths.outline)) == equations(TEXT, paths.factored)
    assert paths.count() == lattice.count(paths.lattice())
    assert list(islice(paths, 500)) == list(islice(Listing(paths.lattice()), 500))


def mixed(rule, pattern="..."):
    """Paths of a model whose layers differ: other mixers, mixtures of experts, and gated heads."""
    mixer, expert = Kind("s", "mixer", "layer", "S"), Kind("m", "expert", "part", "M", 2, mark="e", rest="shared")
    stages = [
        LayerShape(mixer, 0, moving_ports=("",)),
        mlp_shape(0),
        replace(heads_shape(1, 4), ports=("q", "k", "v", "g")),
        LayerShape(MLP, 1, ports=("", "r"), part=expert, n_parts=8, has_rest=True),
        heads_shape(2, 2),
    ]
    return select(lower(Shape("mixed", tuple((stage,) for stage in stages)), RULES[rule]), pattern)


def test_layers_that_differ_print_with_their_own_symbols():
    paths = mixed("contrast")
    assert paths.count() == 2 * 2 * (1 + 4 * 4) * 3 * (1 + 2 * 3)
    text = " ".join(str(paths).split())
    assert "(Id + M^{1} + M_r^{1})" in text
    assert "Σ_{h∈1.0-3} G^{h}) (Id + M^{0}) (Id + S^{0}) E" in text
    assert "S crosses a mixer, M crosses an MLP, M_r enters one by its port r, Q, K, V and G enter a head" in text
    assert "U M^{1.e3} G^{1.2} S^{0} E" in str(mixed("contrast", "s0 1.2:g m1.e3"))
    assert "(A^{1.2} ⊗ (W_U W_OV^{1.2})) s^{0}" in str(mixed("frozen", "s0 1.2"))
