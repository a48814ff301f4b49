"""Other tools on the same work. Run each in an environment of its own, as speed.md says.

python benchmarks/peers.py ipe | edges | composition | sweep
"""

import sys

import torch
from common import PAIR, ioi, peak_gigabytes, seconds


def bridge():
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers("gpt2", device="cpu").eval()


def ipe():
    from ipe.experiment import ExperimentManager
    from transformer_lens import HookedTransformer

    model = HookedTransformer.from_pretrained("gpt2", device="cpu")
    texts = ([PAIR[key]] for key in ("prompt", "target", "baseline", "versus"))
    arguments = [model, *texts]
    options = {"metric": "indirect_effect", "positional_search": False, "algorithm_params": {"top_n": 20}}
    return seconds(lambda: ExperimentManager(*arguments, **options).run(), 2)


def edges():
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model = bridge()
    clean, corrupt = (model.to_tokens(PAIR[key]) for key in ("prompt", "baseline"))
    target, versus = (model.to_single_token(PAIR[key]) for key in ("target", "versus"))

    def metric(logits):
        return (logits[:, -1, target] - logits[:, -1, versus]).sum()

    return seconds(lambda: attribution_patch(model, clean, corrupt, metric, EdgeAttributionConfig("edge")), 2)


@torch.no_grad()
def composition():
    model = bridge()
    model.enable_compatibility_mode()
    return seconds(lambda: [model.all_composition_scores(mode) for mode in "QKV"], 1)


@torch.no_grad()
def sweep():
    """Each head of layers 0 to 8 into three queries, as one hooked pass a sender: the least that hooks need."""
    model, rows = bridge(), ioi(8)
    model.enable_compatibility_mode()
    model.set_use_split_qkv_input(True)
    clean, corrupt = model.to_tokens(rows["prompt"]), model.to_tokens(rows["baseline"])

    def work():
        a, b = (model.run_with_cache(x, names_filter=lambda n: n.endswith("hook_z"))[1] for x in (clean, corrupt))
        for layer in range(9):
            name = f"blocks.{layer}.attn.hook_z"
            for change in torch.einsum("bthd,hdm->hbtm", b[name] - a[name], model.blocks[layer].attn.W_O):

                def add(x, hook, change=change):
                    x = x.clone()
                    x[:, :, [6, 9] if "blocks.9." in hook.name else [0]] += change[:, :, None]
                    return x

                model.run_with_hooks(clean, fwd_hooks=[(f"blocks.{i}.hook_q_input", add) for i in (9, 10)])

    return seconds(work, 1)


if __name__ == "__main__":
    time = {"ipe": ipe, "edges": edges, "composition": composition, "sweep": sweep}[sys.argv[1]]()
    print(f"{sys.argv[1]}: {time:.2f} s, {peak_gigabytes():.1f} GB")
