"""Set the weights of the `induction` model by formula, so that its circuit is known.

    python models/induction.py models/weights/induction

The stream has three blocks, each with one dimension for every token: the token here, the token
before, and the prediction. A fourth block holds the position, which joins queries and keys only.

    0.0  previous-token head: writes the token before into the second block
    0.1  attends evenly, and slightly raises the tokens that it sees
    1.0  induction head: matches its token with the second block, and predicts the token there
    1.1  attends to itself, and slightly lowers its own token
"""

import json
import sys
from pathlib import Path
from string import ascii_uppercase

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

VOCABULARY = ["<bos>", *ascii_uppercase]
V, N_CTX, D_HEAD = len(VOCABULARY), 32, 32
D_MODEL = 3 * V + N_CTX
SHARP = 10 * D_HEAD**0.5  # a match scores 10, once scores are scaled


def weights() -> dict[str, Tensor]:
    here, before, predicted, place = torch.eye(D_MODEL).split([V, V, V, N_CTX])  # each picks out its block
    into_head = torch.eye(V, D_HEAD)
    Q, K, W_V = torch.zeros(3, 2, 2, D_MODEL, D_HEAD)
    W_O = torch.zeros(2, 2, D_HEAD, D_MODEL)

    Q[0, 0], K[0, 0] = SHARP * place.T, place.T @ torch.eye(N_CTX).roll(1, 1).triu()
    Q[1, 0], K[1, 0] = SHARP * here.T @ into_head, before.T @ into_head
    # With no match the induction head rests on the start token, which scores half as much.
    Q[1, 0, :V, -1], K[1, 0, 0, -1] = SHARP / 2, 1
    Q[1, 1], K[1, 1] = SHARP * place.T, place.T
    W_V[:] = here.T @ into_head
    W_V[1, 0, 0] = 0
    for (layer, head), block, strength in (
        ((0, 0), before, 1),
        ((0, 1), predicted, 1),
        ((1, 0), predicted, 10),
        ((1, 1), predicted, -1),
    ):
        W_O[layer, head] = strength * into_head.T @ block

    state = {"embed.W_E": here, "pos_embed.W_pos": place, "unembed.W_U": predicted.T}
    for name, W in zip("QKVO", (Q, K, W_V, W_O), strict=True):
        state |= {f"blocks.{layer}.attn.W_{name}": W[layer] for layer in range(2)}
    return {name: W.clone().contiguous() for name, W in state.items()}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights(), folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}, unk_token="<none>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "n_layers": 2,
        "d_model": D_MODEL,
        "n_heads": 2,
        "d_head": D_HEAD,
        "n_ctx": N_CTX,
        "d_vocab": V,
        "attn_only": True,
        "biases": False,
        "normalization_type": None,
        "positional_embedding_type": "shortformer",
        "bos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


if __name__ == "__main__":
    main()
