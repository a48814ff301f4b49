"""Train an attention-only transformer on a text file, and save a folder that pathalg loads.

    python models/train.py corpus.txt my-model --layers 2

The architecture is the paper's: no MLPs, no biases, and sinusoidal positions that join the query
and key inputs only. The norm is LayerNorm without parameters.
"""

import argparse
import json
import math
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import Progress
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn

BOS = "<|bos|>"  # always id 0
D_MODEL, N_HEADS, D_HEAD, N_CTX, D_VOCAB = 128, 8, 32, 128, 4096
BATCH, LEARNING_RATE = 16, 3e-3
BLOCK, HELD_OUT_EVERY, SAMPLE = 2000, 50, 60_000  # characters; one block in 50; characters
LEAST_TEXT = 20_000


class Transformer(nn.Module):
    def __init__(self, n_layers: int, d_vocab: int) -> None:
        super().__init__()
        self.W_E = nn.Parameter(torch.randn(d_vocab, D_MODEL))
        self.W_U = nn.Parameter(torch.randn(D_MODEL, d_vocab) * 0.02)
        self.W_QKV = nn.Parameter(torch.randn(n_layers, 3, D_MODEL, N_HEADS * D_HEAD) * 0.04)
        self.W_O = nn.Parameter(torch.randn(n_layers, N_HEADS * D_HEAD, D_MODEL) * 0.03)
        angles = torch.arange(N_CTX)[:, None] * 1000 ** -torch.linspace(0, 1, D_MODEL // 2)
        self.W_pos = torch.cat([angles.sin(), angles.cos()], dim=-1)

    def forward(self, ids: Tensor, pool: Tensor | slice) -> Tensor:
        """The logits of the tokens in `pool`, which is also what the ids index."""
        x = F.embedding(ids, self.W_E[pool])
        future = torch.full([ids.shape[1]] * 2, -math.inf, dtype=torch.bfloat16).triu(1)
        for (W_Q, W_K, W_V), W_O in zip(self.W_QKV, self.W_O, strict=True):
            normed = F.layer_norm(x, [D_MODEL])
            placed = normed + self.W_pos[: ids.shape[1]]
            q, k, v = (
                y.unflatten(-1, (N_HEADS, D_HEAD)).transpose(1, 2) for y in (placed @ W_Q, placed @ W_K, normed @ W_V)
            )
            z = (q / D_HEAD**0.5 @ k.mT + future).softmax(-1) @ v
            x = x + z.transpose(1, 2).flatten(2) @ W_O
        return F.layer_norm(x, [D_MODEL]) @ self.W_U[:, pool]

    def loss(self, ids: Tensor, pool: Tensor | slice = slice(None)) -> Tensor:
        return F.cross_entropy(self(ids[:, :-1], pool).flatten(0, 1), ids[:, 1:].flatten())

    def lens_state_dict(self) -> dict[str, Tensor]:
        """The weights under TransformerLens's names, in float16 to halve the file."""
        state = {"embed.W_E": self.W_E, "pos_embed.W_pos": self.W_pos, "unembed.W_U": self.W_U}
        for layer, (W_QKV, W_O) in enumerate(zip(self.W_QKV, self.W_O, strict=True)):
            for letter, W in zip("QKV", W_QKV, strict=True):
                state[f"blocks.{layer}.attn.W_{letter}"] = W.unflatten(1, (N_HEADS, D_HEAD)).transpose(0, 1)
            state[f"blocks.{layer}.attn.W_O"] = W_O.unflatten(0, (N_HEADS, D_HEAD))
        return {name: W.detach().half().contiguous() for name, W in state.items()}


def split(text: str) -> tuple[list[str], list[str]]:
    """Blocks to train on, and blocks held out at even intervals."""
    blocks = [text[i : i + BLOCK] for i in range(0, len(text), BLOCK)]
    return [b for i, b in enumerate(blocks) if i % HELD_OUT_EVERY != 1], blocks[1::HELD_OUT_EVERY]


def train_tokenizer(blocks: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=D_VOCAB,
        special_tokens=[BOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(blocks, trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, blocks: list[str]) -> Tensor:
    return torch.tensor([i for block in tokenizer.encode_batch(blocks) for i in block.ids])


def draw_batch(tokens: Tensor, repeats: float) -> Tensor:
    """Rows of text after a BOS. A share of them repeat a few random tokens instead."""
    rows = tokens[torch.randint(len(tokens) - N_CTX, (BATCH, 1)) + torch.arange(N_CTX)]
    for row in rows[: round(BATCH * repeats)]:
        period = int(torch.randint(8, 49, ()))
        # Half the rows draw from the vocabulary and half from the corpus, so rare tokens are copied too.
        pool = tokens if torch.rand(()) < 0.5 else torch.arange(1, int(tokens.max()) + 1)
        row[:] = pool[torch.randint(len(pool), (period,))].repeat(N_CTX // period + 1)[:N_CTX]
    return F.pad(rows, (1, 0))


def draw_repeats(commonest: Tensor, progress: float) -> tuple[Tensor, Tensor]:
    """A warm-up batch, all repeats, and the pool that it draws on: short rows from 64 tokens at first, and
    whole rows from all by the end.

    With a vocabulary this large and a model this small, induction heads do not form from the mix alone
    in 20M tokens. They form in a few hundred of these steps, and the mix then keeps them.
    """
    progress = progress**2
    pool = F.pad(commonest[: round(64 * (len(commonest) / 64) ** progress)], (1, 0))
    length = round(N_CTX / 4 * 4**progress)
    rows = BATCH * N_CTX // 2 // length
    period = torch.randint(4, length // 2 + 1, (rows, 1))
    return F.pad(torch.randint(1, len(pool), (rows, length)).gather(1, torch.arange(length) % period), (1, 0)), pool


def fit(model: Transformer, tokens: Tensor, steps: int, warm_up: int, repeats: float, bfloat16: bool) -> None:
    steps += warm_up
    commonest = tokens.bincount(minlength=len(model.W_E))[1:].argsort(descending=True, stable=True) + 1
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 100, 1.0, 2.5 * (1 - step / steps))
    )
    console = Console(stderr=True)
    with Progress(console=console) as progress:
        task = progress.add_task("training", total=steps)
        for step in range(steps):
            batch = draw_repeats(commonest, step / warm_up) if step < warm_up else (draw_batch(tokens, repeats),)
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = model.loss(*batch)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            progress.update(task, advance=1, description=f"loss {loss.item():.2f}")
            if not console.is_terminal and step % 500 == 0:
                console.print(f"step {step} of {steps}: loss {loss.item():.2f}")


@torch.no_grad()
def held_out_loss(model: Transformer, tokens: Tensor) -> float:
    width = min(N_CTX - 1, len(tokens))
    rows = F.pad(tokens[: len(tokens) // width * width].view(-1, width), (1, 0))
    return sum(model.loss(part).item() * len(part) for part in rows.split(64)) / len(rows)


def save_text(folder: Path, tokenizer: Tokenizer, tokens: Tensor, held_out: list[str]) -> None:
    """The tokenizer, the training text's token and bigram counts, and a held-out sample."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    d_vocab = tokenizer.get_vocab_size()
    pairs, pair_counts = (tokens[:-1] * d_vocab + tokens[1:]).unique(return_counts=True)
    counts = {
        "token_counts": tokens.bincount(minlength=d_vocab).int(),
        "bigrams": pairs.int(),
        "bigram_counts": pair_counts.int(),
    }
    save_file(counts, folder / "counts.safetensors")
    every = math.ceil(len(held_out) * BLOCK / SAMPLE)
    (folder / "heldout.txt").write_text("\n".join(held_out[::every]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("out", type=Path, help="a new folder for the model")
    parser.add_argument("--layers", type=int, default=2, help="of attention")
    parser.add_argument("--steps", type=int, default=4000, help=f"of {BATCH * N_CTX} tokens each")
    parser.add_argument("--repeats", type=float, default=0.25, help="share of rows that repeat random tokens")
    parser.add_argument("--warm-up", type=int, default=2500, help="earlier steps, on repeated random tokens alone")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    parser.add_argument("--bfloat16", action="store_true", help="faster on processors that have bfloat16")
    parser.add_argument("--text-folder", type=Path, help="for the tokenizer and counts, if not OUT")
    args = parser.parse_args()
    if min(args.layers, args.warm_up) < 0 or args.steps < 1 or not 0 <= args.repeats <= 1:
        parser.error("give --layers and --warm-up of 0 or more, --steps of 1 or more and --repeats from 0 to 1")
    if (args.out / "config.json").exists():
        parser.error(f"{args.out} already holds a model: name a new folder")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{error}: give a UTF-8 text file and a folder that can be written")
    if len(text) < LEAST_TEXT:
        parser.error(f"{args.text} has {len(text)} characters: give at least {LEAST_TEXT}")

    torch.manual_seed(args.seed)
    blocks, held_out = split(text)
    tokenizer = train_tokenizer(blocks)
    tokens = encode(tokenizer, blocks)
    model = Transformer(args.layers, tokenizer.get_vocab_size())
    fit(model, tokens, args.steps, args.warm_up, args.repeats, args.bfloat16)

    text_folder = args.text_folder or args.out
    save_text(text_folder, tokenizer, tokens, held_out)
    save_file(model.lens_state_dict(), args.out / "model.safetensors")
    config = {
        "n_layers": args.layers,
        "d_model": D_MODEL,
        "n_heads": N_HEADS,
        "d_head": D_HEAD,
        "n_ctx": N_CTX,
        "d_vocab": tokenizer.get_vocab_size(),
        "attn_only": True,
        "biases": False,
        "normalization_type": "LNPre",
        "positional_embedding_type": "shortformer",
        "bos_token_id": 0,
        "tokenizer_name": Path(os.path.relpath(text_folder, args.out)).as_posix(),
    }
    (args.out / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    loss = held_out_loss(model, encode(tokenizer, held_out))
    print(f"Trained on {len(tokens):,} tokens of text. Held-out loss: {loss:.3f} nats.")
    print(f"Next: pathalg heads {args.out}")


if __name__ == "__main__":
    main()
