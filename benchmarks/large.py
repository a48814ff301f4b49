"""A top 20 on a randomly initialised Llama of 1.2B parameters, from a bfloat16 file."""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from common import peak_gigabytes, seconds
from safetensors.torch import save_file

import pathalg as pa
from pathalg.loading.checkpoint import _params

CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


def write(folder):
    torch.manual_seed(0)
    (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
    shapes = {p.name: p.shape for p in _params(pa.load(folder).network) if p.tied is None}
    state = {name: (0.02 * torch.randn(s) if len(s) > 1 else torch.ones(s)).bfloat16() for name, s in shapes.items()}
    save_file(state, Path(folder) / "model.safetensors")
    print(f"{sum(w.numel() for w in state.values()) / 1e9:.2f}B parameters")


def rank(folder):
    warnings.simplefilter("ignore")
    ids, rankings = list(range(100, 115)), []
    question = {"baseline": [*ids[:10], 7, *ids[11:]], "target": 5, "versus": 6, "dtype": "bfloat16"}
    took = seconds(lambda: rankings.append(pa.rank(pa.trace(folder, ids, **question))), 1)
    complete, gap = rankings[0].complete, abs(rankings[0].total - rankings[0].output)
    print(f"top 20, with loading: {took:.1f} s, {peak_gigabytes():.1f} GB; {complete=}; gap {gap:.0e}")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"write": write, "rank": rank}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for step in ("write", "rank"):
                subprocess.run([sys.executable, __file__, step, folder], check=True)
