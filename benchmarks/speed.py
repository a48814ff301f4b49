"""The table of speed.md. Each row runs in a process of its own, so that its peak memory is its own.

python benchmarks/speed.py [ROW ...]
python benchmarks/speed.py goals
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from common import PAIR, PROSE, SWEEP, ioi, peak_gigabytes, seconds
from safetensors.torch import save_file

import pathalg as pa

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PRONOUN = {
    "prompt": "So the woman is a great friend, isn't",
    "baseline": "So the man is a great friend, isn't",
    "target": " she",
    "versus": " he",
}
CAPITAL = {"prompt": "What is the capital of Australia?", "chat": True}
CHAT = CAPITAL | {
    "baseline": "What is the capital of Canada?",
    "prefill": "The capital is",
    "target": " Canberra",
    "versus": " Ottawa",
}


def against_forward(work, name="gpt2", question=PAIR, repeats=9):
    """F is one transformers forward pass of the prompts. The two are timed in turns, since a machine's speed drifts."""
    model = pa.load(name)
    pa.trace(model, "a")  # which reads the weights
    rows = []

    def traced():
        run = pa.trace(model, **question)
        rows[:] = run.rows
        work(run)

    first, peak = seconds(traced, 1), peak_gigabytes()
    ids = torch.tensor([row.examples[0].prompt.ids for row in rows])
    import transformers

    oracle = torch.no_grad()(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    if repeats == 1:  # long work needs no warming up
        turns = [(first, seconds(lambda: oracle(ids), 2))]
    else:
        turns = [(seconds(traced, 1), seconds(lambda: oracle(ids), 3)) for _ in range(repeats)]
    ours, forward = map(statistics.median, zip(*turns, strict=True))
    return f"{ours / forward:.1f} F | {ours:.2f} s, F = {forward:.3f} s | {peak:.1f} GB"


def differing(length):
    """The indirect-object pair after some prose, with the first token changed too."""
    encode = pa.load("gpt2").need_tokenizer().encode
    prose = encode(PROSE * 30)[: length - 15]
    sides = {
        key: [*encode(first), *prose, *encode(" " + PAIR[key])] for key, first in (("prompt", "A"), ("baseline", "B"))
    }
    return PAIR | sides


def changed_early(length, name="gpt2"):
    """A word to remember, some prose, and a question about the word, which the baseline changes."""
    encode = pa.load(name).need_tokenizer().encode
    prose, question = encode(PROSE * 130)[: length - 12], encode(" Remember, the secret word is")
    words = {"prompt": "apple", "baseline": "river"}
    sides = {key: [*encode(f"The secret word is {word}."), *prose, *question] for key, word in words.items()}
    return sides | {"target": " apple", "versus": " river"}


def unrelated(length):
    """Two stretches of prose that differ at every token."""
    ids = pa.load("gpt2").need_tokenizer().encode(PROSE * 30)
    return {"prompt": ids[:length], "baseline": ids[7 : 7 + length], "target": ids[length], "measure": "logit"}


def repeats(count):
    """For `two-layer`: a repeated word, whose first copy the baseline changes."""
    draw, rows = random.Random(0), []
    words = "green small old great little good new young".split(), "ship house man room door horse king book".split()  # noqa: SIM905
    for _ in range(count):
        (first, other), noun = draw.sample(words[0], 2), draw.choice(words[1])
        text = f"She saw the {{}} {noun}. It was a {first}"
        rows.append({"prompt": text.format(first), "baseline": text.format(other), "target": f" {noun}"})
    return {"data": rows, "measure": "logit"}


def ratio(first, second, counts=(5, 5)):
    """The time of the second against that of the first."""
    a, b = (seconds(work, count) for work, count in zip((first, second), counts, strict=True))
    return f"{b / a:.1f} times | {b:.2f} s against {a:.2f} s | {peak_gigabytes():.1f} GB"


def ranking(model, question, **options):
    return lambda: pa.rank(pa.trace(model, **question), **options)


def sizes(name, question, small, large):
    model = pa.load(name)
    return ratio(ranking(model, question(small)), ranking(model, question(large)), (3, 1))


def unequal():
    """The baseline has one token fewer than the prompt, against a baseline of the prompt's length."""
    text, model = "The capital of {} is the city of", pa.load("gpt2")
    question = {"prompt": text.format("New Zealand"), "target": " Wellington", "versus": " Paris"}
    return ratio(*(ranking(model, question | {"baseline": text.format(x)}) for x in ("South France", "France")))


def one_split():
    model = pa.load("gpt2")
    return ratio(ranking(model, PAIR), ranking(model, PAIR, split="m10"))


def dictionaries():
    """Twelve random top-50 transcoders of 24,576 features, in sparsify's format."""
    with tempfile.TemporaryDirectory() as folder:
        for layer in range(12):
            (site := Path(folder, f"h.{layer}.mlp")).mkdir()
            directions = torch.nn.functional.normalize(torch.randn(2, 24_576, 768), dim=-1)
            tensors = {"encoder.weight": directions[0], "W_dec": directions[1].clone()}
            save_file(
                tensors | {"encoder.bias": torch.zeros(24_576), "b_dec": torch.zeros(768)}, site / "sae.safetensors"
            )
            (site / "cfg.json").write_text(json.dumps({"d_in": 768, "num_latents": 24_576, "k": 50, "transcode": True}))
        model = pa.load("gpt2")
        return ratio(ranking(model, PAIR), ranking(pa.load(model, features=folder), PAIR, split="features"))


def explained_afresh(run):
    """A model remembers what kinds its heads are, which a first explanation has to find out."""
    run.model.head_roles = None
    return pa.explain(run)


def page(run):
    run.model.head_roles = None
    with tempfile.TemporaryDirectory() as folder:
        pa.report(run, f"{folder}/a.html")


def process(*arguments):
    return seconds(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), 3)


def whole_process():
    ours = process(
        "-m", "pathalg", "rank", "gpt2", *(part for key, text in PAIR.items() for part in (f"--{key}", text))
    )
    script = (
        "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T;"
        f"M.from_pretrained('gpt2')(**T.from_pretrained('gpt2')({PAIR['prompt']!r}, return_tensors='pt'))"
    )
    theirs = process("-c", script)
    return f"{ours / theirs:.2f} of transformers' | {ours:.1f} s against {theirs:.1f} s |"


def alone(work):
    model = pa.load("gpt2")
    pa.trace(model, "a")
    return f" | {seconds(lambda: work(model), 1):.2f} s | {peak_gigabytes():.1f} GB"


def patched_text():
    """Twenty tokens without a patch and twenty with it, against twenty by transformers with no cache."""
    import transformers

    model, oracle = pa.load("gpt2"), transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    ids = torch.tensor([pa.trace(model, **PAIR).rows[0].examples[0].prompt.ids])
    settings = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False, "use_cache": False}

    def ours():
        pa.patch(pa.trace(model, **PAIR), "through 5.5", generate=20)

    turns = [(seconds(ours, 1), seconds(lambda: oracle.generate(ids, **settings), 1)) for _ in range(3)]
    patched, plain = map(statistics.median, zip(*turns, strict=True))
    return f"{patched / plain:.1f} of transformers' | {patched:.1f} s against {plain:.1f} s |"


def diagram():
    paths = pa.rank(pa.trace("gpt2", **PAIR), top=200, positions=True)
    with tempfile.TemporaryDirectory() as folder:
        return f" | {seconds(lambda: pa.render(paths, f'{folder}/a.svg'), 3):.2f} s |"


ROWS = {
    "top20": lambda: against_forward(pa.rank),
    "proven": lambda: against_forward(lambda run: pa.rank(run, prove=True), repeats=3),
    "top1000": lambda: against_forward(lambda run: pa.rank(run, top=1000), repeats=3),
    "sum": lambda: against_forward(lambda run: pa.evaluate(run, "through 8.6,8.10")),
    "sum-order": lambda: against_forward(lambda run: pa.evaluate(run, "order 2-3")),
    "patch": lambda: against_forward(lambda run: pa.patch(run, "... 8.6 9.9:q ...")),
    "edges": lambda: against_forward(pa.edges),
    "smol": lambda: against_forward(pa.rank, SMOL, PAIR | {"bos": False}),
    "pairs100": lambda: against_forward(pa.rank, question=ioi(100), repeats=1),
    "rows-gpt2": lambda: sizes("gpt2", ioi, 20, 200),
    "rows-small": lambda: sizes("two-layer", repeats, 200, 2000),
    "unequal": unequal,
    "explain": lambda: against_forward(explained_afresh),
    "explain1000": lambda: against_forward(explained_afresh, question=changed_early(1000), repeats=1),
    "explain4000": lambda: against_forward(explained_afresh, SMOL, changed_early(4000, SMOL), repeats=1),
    "nodes1000": lambda: against_forward(pa.nodes, question=changed_early(1000), repeats=2),
    "nodes4000": lambda: against_forward(pa.nodes, SMOL, changed_early(4000, SMOL), repeats=1),
    "chat20": lambda: against_forward(pa.rank, SMOL, CHAT, repeats=3),
    "chat-page": lambda: against_forward(page, SMOL, CHAT, repeats=2),
    "chat-spread": lambda: against_forward(pa.rank, SMOL, CAPITAL | {"baseline_embedding": "mean"}, repeats=1),
    "explain-experts": lambda: against_forward(pa.explain, GRANITE, PRONOUN | {"bos": False}, repeats=3),
    "explain100": lambda: against_forward(pa.explain, question=ioi(100), repeats=1),
    "page": lambda: against_forward(page, repeats=5),
    "neuron-sums": lambda: against_forward(lambda run: pa.nodes(run, split="mlp")),
    "one-split": one_split,
    "all-split": lambda: against_forward(lambda run: pa.rank(run, split="mlp"), repeats=3),
    "dictionaries": dictionaries,
    "tokens150": lambda: sizes("gpt2", differing, 15, 150),
    "unrelated150": lambda: sizes("gpt2", unrelated, 15, 150),
    "tokens1024": lambda: against_forward(pa.rank, question=differing(1024), repeats=1),
    "process": whole_process,
    "patched-text": patched_text,
    "count": lambda: f" | {process('-m', 'pathalg', 'expand', '80x64+mlp', '--count'):.2f} s |",
    "sweep": lambda: alone(lambda model: pa.patch(pa.trace(model, **ioi(8)), SWEEP, each="0-8._")),
    "composition": lambda: alone(pa.composition),
    "trigrams": lambda: alone(lambda model: pa.trigrams(model, "9.9")),
    "diagram": diagram,
}
GOALS = "explain1000 nodes1000 chat20 chat-page chat-spread top20 proven rows-small unrelated150".split()  # noqa: SIM905

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = GOALS if sys.argv[1:] == ["goals"] else sys.argv[1:] or list(ROWS)
    if len(names) == 1:
        print(f"| {names[0]} | {ROWS[names[0]]()} |")
    else:
        for name in names:
            row = subprocess.run([sys.executable, __file__, name], check=True, capture_output=True, text=True)
            print(row.stdout, end="", flush=True)
