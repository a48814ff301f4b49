import copy
import dataclasses
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import tiny
import torch
from conftest import DATA
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import pathalg as pa
from pathalg.errors import NoFamily


@pytest.fixture
def folder(tmp_path):
    tiny.oracle("llama").save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "vision"}}, "model type 'gemma4'"),
        ({"model_type": "bert"}, "an encoder"),
        ({"model_type": "mamba"}, "model type 'mamba'"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "post-LN"),
        ({"quantization_config": {"bits": 4}, "hidden_act": "solu"}, "quantised weights; the activation 'solu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rotary type 'longrope'"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn"}}, "rotary type 'longrope'"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm"),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5, "head_dim": 4}, "the config field 'head_dim'"),
        ({"per_layer_config": {"0": {"hidden_act": "relu"}}}, "differ by layer"),
        ({"model_type": None, **tiny.lens()[1], "clip_qkv": 8.0}, "clip_qkv.*by its hub name"),
        ({"model_type": None, **tiny.lens()[1], "rotary_scaling_factor": 8}, "rotary_scaling_factor"),
    ],
)
def test_what_no_family_covers_is_named_where_there_is_no_code_to_follow(folder, fields, says):
    edit_config(folder, **fields)
    with pytest.raises(NoFamily, match=says):
        pa.load(load_file(folder / "model.safetensors"), config=folder / "config.json")


def test_a_config_that_is_far_larger_than_its_weights_is_refused_before_they_are_made_up(folder):
    edit_config(folder, model_type="mixtral", hidden_size=2400, intermediate_size=2400)
    with pytest.raises(pa.PathalgError, match="most of them are missing"):
        pa.load(folder)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"num_hidden_layers": 10**9}, "from 0 to 256"),
        ({"num_hidden_layers": 3}, "are missing"),
        ({"num_hidden_layers": 1}, "no place in its config"),
        ({"intermediate_size": 21}, "in shape"),
        ({"num_key_value_heads": 4}, "do not divide"),
    ],
)
def test_a_wrong_config_is_named(folder, fields, says):
    edit_config(folder, **fields)
    with pytest.raises(pa.PathalgError, match=says) as raised:
        pa.trace(pa.load(folder), [1, 2])
    assert not isinstance(raised.value, NoFamily)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda w: w * torch.nan, "NaN"),
        (lambda w: w / 0, "infinite"),
        (lambda w: w.char(), "quantised"),
        (lambda w: w * 1e30, "overflows"),
    ],
)
def test_bad_weights_are_reported(folder, change, says):
    state, key = load_file(folder / "model.safetensors"), "model.layers.0.mlp.down_proj.weight"
    save_file({k: w.clone() for k, w in state.items()} | {key: change(state[key])}, folder / "model.safetensors")
    with pytest.raises(pa.PathalgError, match=says):
        pa.trace(pa.load(folder), [1, 2])


def test_a_truncated_file_and_no_file(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(pa.PathalgError, match="truncated"):
        pa.trace(pa.load(folder), [1, 2])
    file.unlink()
    assert pa.expand(pa.load(folder), rule="gate").count() > 14**2
    with pytest.raises(pa.PathalgError, match="has no weights"):
        pa.trace(pa.load(folder), [1, 2])


def test_a_missing_shard(tmp_path):
    tiny.oracle("llama").save_pretrained(tmp_path, max_shard_size="8KB")
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(pa.PathalgError, match="no shard 'model-00002"):
        pa.trace(pa.load(tmp_path), [1, 2])


def test_code_in_a_checkpoint_is_never_run(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"x": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(pa.PathalgError, match="never run"):
        pa.trace(pa.load(folder), [1, 2])
    assert not (folder / "ran").exists()


@pytest.fixture(scope="module")
def hub():
    """A hub on this machine, with one model that has only a config."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name, body = self.path.split("/")[2], b'{"model_type": "gpt2", "n_layer": 1, "n_head": 2}'
            faults = {"gated": (403, "GatedRepo"), "misspelt": (404, "RepoNotFound"), "down": (418, "")}
            faults |= {"forbidden": (403, ""), "expired": (401, ""), "unbranched": (404, "RevisionNotFound")}
            status, code = faults.get(name, (200, "") if self.path.endswith("/config.json") else (404, "EntryNotFound"))
            self.send_response(status)
            for key, value in {
                "X-Error-Code": code,
                "X-Error-Message": "Invalid credentials in Authorization header" * (name == "expired"),
                "X-Repo-Commit": "a" * 40,
                "ETag": '"1"',
                "Content-Length": len(body),
            }.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "offline", "says"),
    [
        ("gated", 0, "is gated"),
        ("misspelt", 0, "Check the spelling"),
        ("down", 0, "status 418"),
        ("expired", 0, "rejects your access token"),
        ("unbranched", 0, "no revision 'v2'"),
        ("fine", 1, "revision 'v2': it is not in the cache, and offline mode"),
        ("forbidden", 0, "give your token permission"),
        ("fine", 0, ""),
        ("fine/runs/step-10", 0, ""),
    ],
)
def test_the_hub(hub, name, offline, says, cli, monkeypatch):
    template = hub[0] + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": hub[0], "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": bool(offline)}
    for key, value in (settings | {"HF_HUB_CACHE": "cache", "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(f"huggingface_hub.constants.{key}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    status, text, errors = cli("expand", f"us/{name}", "order 1", "--count", "--revision", "v2")
    assert (status, text) == ((2, "") if says else (0, "4\n")), errors
    assert says in " ".join(errors.split())
    assert says or f"/us/fine/resolve/v2{name.removeprefix('fine')}/config.json" in map(unquote, hub[1])
    assert says or pa.load(f"us/{name}", revision="v2").revision == "a" * 40
    assert not any("safetensors" in path or "tokenizer" in path for path in hub[1])


def test_a_path_that_exists_is_never_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("the hub was asked"))
    (tmp_path / "runs" / "latest").mkdir(parents=True)
    with pytest.raises(pa.PathalgError, match=r"runs/latest has no config\.json"):
        pa.load("runs/latest")


def test_expanding_imports_neither_torch_nor_transformers_and_a_bundled_model_needs_only_torch(folder):
    edit_config(folder, a_note="from training")
    script = f"""
import sys, pathalg as pa
pa.expand({str(folder)!r}).count()
assert not {{"torch", "transformers"}} & set(sys.modules)
pa.trace("two-layer", "The cat", " sat")
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_row_is_measured_against_the_memory_of_its_own_device(monkeypatch):
    executor = copy.copy(pa.trace(tiny.model("gpt2"), tiny.IDS, 3, 4).executor)
    executor.weights, executor.memory = dataclasses.replace(executor.weights, device=torch.device("cuda:0")), 0
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10, 1000))
    with pytest.raises(pa.PathalgError, match="more than the device cuda:0 has"):
        executor.shares()


def test_a_whole_model_is_read_from_a_folder_of_a_cached_repository(tmp_path):
    repository = tmp_path / "models--us--runs"
    tiny.oracle("llama").save_pretrained(repository / "snapshots" / ("a" * 40) / "seed-0" / "step-10")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    model = pa.load("us/runs/seed-0/step-10", cache_dir=tmp_path, local_files_only=True)
    expected = tiny.logits("llama", tiny.IDS)[-1]
    assert pa.trace(model, tiny.IDS, 3, 4).output == pytest.approx(float(expected[3] - expected[4]), abs=1e-4)


JUNK = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, -1, 1, 3, 10**9, 10**400, 0.5, 1e300, "", "LN", "yarn", "9.9"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["rope_type", "factor", "path"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=600)
@given(st.sampled_from([*tiny.CONFIGS, "lens"]), st.data())
def test_a_damaged_config_gives_a_model_or_our_own_error(name, data):
    config = tiny.lens()[1] if name == "lens" else tiny.oracle(name).config.to_dict()
    for _ in range(2):
        config[data.draw(st.sampled_from(sorted(config)))] = data.draw(JUNK)
    try:
        assert pa.expand(pa.load({}, config=config)).count() >= 1
    except pa.PathalgError as error:
        assert "model" in str(error)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_ranking_loads_or_gives_our_own_error(tmp_path_factory, data):
    saved, file = json.loads((DATA / "ranking-format-1.json").read_text()), tmp_path_factory.getbasetemp() / "r.json"
    part = data.draw(st.sampled_from([saved, saved["shape"], saved["paths"][0]]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(JUNK)
    file.write_text(json.dumps(saved))
    try:
        ranking = pa.Ranking.load(file)
        assert "total" in str(ranking)
        assert pa.render(ranking).source.startswith("digraph")
    except pa.PathalgError as error:
        assert "r.json" in str(error)


def test_a_revision_or_config_that_cannot_apply_is_refused(folder):
    for model in ("induction", "2x2", folder, str(folder), pa.load("induction"), tiny.oracle("llama")):
        with pytest.raises(pa.PathalgError, match="has no revisions"):
            pa.load(model, revision="step1000")
    for model in ("2x2", pa.load("induction")):
        with pytest.raises(pa.PathalgError, match="keeps its own config"):
            pa.load(model, config={"n_layers": 3})


def test_a_folder_is_not_compared_with_a_revision_of_itself(folder, cli):
    status, text, errors = cli("compare", folder, "--ids", "1,2", "--with-revision", "step1000")
    assert (status != 0, text) == (True, "")
    assert "--with-model" in errors
