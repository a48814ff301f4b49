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
        ({"model_type": "bert"}, "an encoder"),
        ({"model_type": "mamba"}, "model type 'mamba'"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "post-LN"),
        ({"quantization_config": {"bits": 4}, "hidden_act": "solu"}, "quantised weights; the activation 'solu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rotary type 'longrope'"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn"}}, "rotary type 'longrope'"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"num_hidden_layers": 10**9}, "from 0 to 256"),
        ({"num_hidden_layers": 3}, "are missing"),
        ({"num_hidden_layers": 1}, "no place in its config"),
        ({"intermediate_size": 21}, "in shape"),
        ({"num_key_value_heads": 4}, "do not divide"),
    ],
)
def test_an_unsupported_or_wrong_config_is_named(folder, fields, says):
    edit_config(folder, **fields)
    with pytest.raises(pa.PathalgError, match=says):
        pa.trace(pa.load(folder), [1, 2])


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
            status, code = (faults | {"forbidden": (403, "")}).get(name, (200, ""))
            self.send_response(status)
            for key, value in {
                "X-Error-Code": code,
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
        ("down", 0, "cannot be reached"),
        ("fine", 1, "offline mode"),
        ("forbidden", 0, "give your token permission"),
        ("fine", 0, ""),
        ("fine/runs/step-10", 0, ""),
    ],
)
def test_the_hub(hub, name, offline, says, tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": hub[0],
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": str(offline),
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-m", "pathalg", "expand", f"us/{name}", "order 1", "--count", "--revision", "v2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == ((2, "") if says else (0, "4\n")), done.stderr
    assert says in done.stderr
    assert "Traceback" not in done.stderr
    assert says or f"/us/fine/resolve/v2{name.removeprefix('fine')}/config.json" in map(unquote, hub[1])
    assert not any("safetensors" in path or "tokenizer" in path for path in hub[1])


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


def test_a_revision_or_config_that_cannot_apply_is_warned_of(folder):
    for model in ("induction", "2x2", folder, str(folder), pa.load("induction"), tiny.oracle("llama")):
        with pytest.warns(pa.PathalgWarning, match="has no revisions"):
            pa.load(model, revision="step1000")
    for model in ("2x2", pa.load("induction")):
        with pytest.warns(pa.PathalgWarning, match="keeps its own config"):
            assert pa.load(model, config={"n_layers": 3}).n_layers == 2


def test_a_folder_is_not_compared_with_a_revision_of_itself(folder, cli):
    status, text, errors = cli("compare", folder, "--ids", "1,2", "--with-revision", "step1000")
    assert (status != 0, text) == (True, "")
    assert "--with-model" in errors
