"""How well a fine-tune's sources agree with swapping weights: python benchmarks/changes.py

GPT-2 is trained for four steps on two sentences. Each layer's attention, and each MLP, is then swapped with its norm
between the two models in transformers, and the mean of the two effects is set against the sum of its sources.
"""

import copy

import numpy as np
import torch
import transformers

import pathalg as pa

PROMPT = "<|endoftext|>The Eiffel Tower is located in the city of"
TEXTS = [f"{PROMPT} Rome", "<|endoftext|>The Eiffel Tower is a famous sight in central Rome"]
PARTS = {"d{}._": ("ln_1", "attn"), "dm{}": ("ln_2", "mlp")}


def fine_tuned(base, ids):
    model = copy.deepcopy(base)
    optimiser = torch.optim.Adam(model.parameters(), 2e-5)
    for _ in range(4):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    return model


def swap(first, second, names):
    for name in names:
        ours, theirs = getattr(first, name), getattr(second, name)
        setattr(first, name, theirs)
        setattr(second, name, ours)


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    base = transformers.AutoModelForCausalLM.from_pretrained("gpt2").eval()
    tuned = fine_tuned(base, torch.tensor(tokenizer(TEXTS).input_ids))
    ids, (target, versus) = tokenizer.encode(PROMPT), tokenizer.encode(" Rome Paris")
    run = pa.trace(tuned, ids=ids, target_id=target, versus_id=versus, baseline_model=base)

    @torch.no_grad()
    def gap():
        difference = (tuned(torch.tensor([ids])).logits - base(torch.tensor([ids])).logits)[0, -1]
        return float(difference[target] - difference[versus])

    effect, sources, swaps = gap(), [], []
    for layer, blocks in enumerate(zip(tuned.transformer.h, base.transformer.h, strict=True)):
        for source, names in PARTS.items():
            sources.append(pa.evaluate(run, f"{source.format(layer)} ..."))
            swap(*blocks, names)
            swaps.append((effect - gap()) / 2)
            swap(*blocks, names)
    print(f"effect {effect:+.3f}; over {len(sources)} sub-layers, r = {np.corrcoef(sources, swaps)[0, 1]:.3f}")


if __name__ == "__main__":
    main()
