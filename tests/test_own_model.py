"""What is explained is the user's own model, with its adapters and hooks, or else it is refused."""

import copy
import functools
import json
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_families import our_logits
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import pathalg as pa
from pathalg.errors import NoFamily
from pathalg.loading.pretrained import transformers_module
from pathalg.loading.source import hub_options, open_source


def fresh(name="gpt2", dtype=torch.float32):
    return copy.deepcopy(tiny.oracle(name)).to(dtype)


def logits_of(module):
    with torch.no_grad():
        return copy.deepcopy(module).float().eval()(torch.tensor([tiny.IDS])).logits[0]


def assert_explained(given, module=None):
    assert (our_logits(pa.load(given), tiny.IDS) - logits_of(module or given)).abs().max() < 1e-4


def hook_on_long_prompts(model):
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, out: out * 0 if out.shape[1] > 14 else None)


def pre_hook_on_one_token(model):
    model.transformer.wte.register_forward_pre_hook(lambda _, ids: (ids[0].masked_fill(ids[0] == 1, 0),))


def wrapped_forward(model):
    mlp = model.transformer.h[1].mlp
    mlp.forward = functools.wraps(mlp.forward)(lambda x, own=mlp.forward: own(x) / 2)


def swapped_activation(model):
    model.transformer.h[1].mlp.act = torch.nn.GELU()


def changed_attribute(model):
    model.transformer.h[0].attn.scaling *= 1.001


def steering(model):
    model.transformer.h[0].register_forward_hook(lambda _, __, out: out + torch.linspace(-1, 1, 24))


def steering_in_place_at_the_last_position(model):
    def hook(_, __, out):
        out[:, -1] += torch.linspace(-1, 1, 24)

    model.transformer.h[0].register_forward_hook(hook)


def hook_that_branches_on_a_token(model):
    model.transformer.wte.register_forward_hook(lambda _, ids, out: out * 2 if 19 in ids[0] else None)


def sum_of_paths(model, ids, baseline=None):
    return pa.evaluate(pa.trace(model, ids=ids, baseline_ids=baseline, target_id=3, versus_id=4))


def own_difference(model, ids):
    logits = model(torch.tensor([ids])).logits[0, -1]
    return float(logits[3] - logits[4])


@pytest.mark.parametrize(
    "change",
    [
        hook_on_long_prompts,
        pre_hook_on_one_token,
        wrapped_forward,
        swapped_activation,
        changed_attribute,
        steering,
        steering_in_place_at_the_last_position,
    ],
)
def test_the_paths_of_a_changed_model_add_up_to_its_own_output(change):
    model, ids = fresh(), [*tiny.IDS, 1, 2, 3, 4, 5, 6]
    plain = own_difference(model, ids)
    change(model)
    loaded, own = pa.load(model), own_difference(model, ids)
    assert own != plain
    assert sum_of_paths(loaded, ids) == pytest.approx(own, abs=1e-5)
    other = [7, *ids[1:]]
    assert sum_of_paths(loaded, ids, other) == pytest.approx(own - own_difference(model, other), abs=1e-5)


def test_a_hook_that_heeds_the_length_never_sees_another_rows():
    model, rows = fresh(), [[*tiny.IDS, 1, 2, 3, 4, 5, 6], tiny.IDS]
    steering_in_place_at_the_last_position(model)
    assert sum_of_paths(model, rows) == pytest.approx(sum(own_difference(model, ids) for ids in rows) / 2, abs=1e-5)
    model = fresh()
    hook_on_long_prompts(model)
    with pytest.raises(pa.PathalgError, match="depends on the length"):
        sum_of_paths(model, rows)


def test_a_hook_that_takes_the_first_row_for_the_output_steers_every_prompt():
    def hook(_, __, out):
        out[0] += torch.linspace(-1, 1, 24)

    model, rows = fresh(), [tiny.IDS, tiny.OTHER]
    model.transformer.h[0].register_forward_hook(hook)
    assert sum_of_paths(model, rows) == pytest.approx(sum(own_difference(model, ids) for ids in rows) / 2, abs=1e-5)


def test_a_clamp_that_never_bites_leaves_the_paths_before_it_alone():
    values = []
    for limit in (None, 1e4):
        model = fresh()
        model.transformer.h[0].register_forward_hook(
            lambda _, __, out, most=limit: (
                (out + 1 + torch.arange(24)).clamp(max=most) if most else out + 1 + torch.arange(24)
            )
        )
        values.append(pa.evaluate(pa.trace(model, ids=tiny.IDS, target_id=3), "tok ..."))
    assert values[1] == pytest.approx(values[0], abs=1e-5) != 0


def test_hooks_that_join_positions_or_heads_make_a_mixer():
    model = fresh("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out[:, :1])
    second = torch.arange(48) // 8 == 1
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, z: z[0] + z[0].roll(8, -1) * second)
    assert [layer.kind.key for layer in pa.load(model).shape.layers] == ["head", "s", "s", "m"]


def test_a_hook_that_branches_on_its_input_is_followed_or_refused():
    model = fresh()
    hook_that_branches_on_a_token(model)
    assert sum_of_paths(model, tiny.IDS) == pytest.approx(own_difference(model, tiny.IDS), abs=1e-5)
    with pytest.raises(pa.PathalgError, match=r"transformer\.wte takes another course"):
        sum_of_paths(model, [*tiny.IDS, 19])


def test_a_hook_that_is_removed_later_stays_in_the_loaded_model():
    model = fresh()
    with model.transformer.h[0].mlp.register_forward_hook(lambda _, __, out: out * 0):
        loaded, own = pa.load(model), own_difference(model, tiny.IDS)
    assert sum_of_paths(loaded, tiny.IDS) == pytest.approx(own, abs=1e-5)


def test_a_hook_on_every_module_and_a_patched_class_are_followed(monkeypatch):
    def halved(module, _, out):
        return out / 2 if type(module).__name__ == "GPT2MLP" else None

    with torch.nn.modules.module.register_module_forward_hook(halved):
        assert_explained(fresh())
    kind = type(fresh().transformer.h[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, x, own=kind.forward: own(self, -x))
    assert_explained(fresh())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_that_leaves_no_other_sign_is_caught_by_the_probe(dtype):
    model = fresh("llama", dtype)
    model.model.rotary_emb.inv_freq *= 1.02
    assert_explained(model)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama/yarn", "gemma3_text", "opt"])
def test_a_narrow_model_is_checked_in_float32_and_left_as_it_was(name):
    model = fresh(name, torch.bfloat16).train()
    before = {key: (t.data_ptr(), t.clone()) for key, t in model.state_dict().items()}
    assert_explained(model)
    assert all(module.training for module in model.modules())
    assert all(t.data_ptr() == before[key][0] and t.equal(before[key][1]) for key, t in model.state_dict().items())


def test_what_transformers_and_torch_add_to_a_model_is_no_change():
    model = fresh()
    model(torch.tensor([tiny.IDS]), output_hidden_states=True)
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable()
    model.transformer.h[0] = torch.compile(model.transformer.h[0])
    model.transformer.h[1].compile()
    model.forward = torch.compile(model.forward)
    assert_explained(torch.compile(model), fresh())


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma3_text"])
def test_a_model_with_transformers_default_attention(name):
    model = fresh(name)
    model.set_attn_implementation("sdpa")
    assert_explained(model)


def test_attention_that_cannot_be_probed_is_set_aside_and_a_users_own_is_followed(monkeypatch):
    model = fresh("gemma2")
    model.set_attn_implementation("flex_attention")
    assert_explained(model, fresh("gemma2"))
    assert model.config._attn_implementation == "flex_attention"

    def queries_alone(module, q, *others, **keywords):
        return q.transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", queries_alone)
    model = fresh("llama")
    model.set_attn_implementation("sdpa")
    assert_explained(model)


def test_a_model_with_no_unembedding_is_refused():
    with pytest.raises(pa.PathalgError, match="AutoModelForCausalLM"):
        pa.load(fresh().transformer)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | settings)


def adapted(name="llama", dtype=torch.float32, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(fresh(name, dtype), lora(**settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.bfloat16},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 9]},
        {"name": "gemma", "target_modules": ["embed_tokens"]},
        {"name": "gpt2", "target_modules": ["c_attn", "lm_head"]},
    ],
)
def test_a_peft_model_has_its_adapter_unless_that_is_disabled(settings):
    model = adapted(**settings)
    before = logits_of(model)
    assert_explained(model)
    with model.disable_adapter():
        assert (logits_of(model) - before).abs().max() > 0.01
        assert_explained(model)
    assert logits_of(model).equal(before)


def test_several_adapters_and_merged_ones():
    model = adapted()
    model.add_adapter("other", lora(target_modules=["q_proj", "v_proj"]))
    for active in (["other"], ["default", "other"]):
        model.base_model.set_adapter(active)
        assert_explained(model)
    model.merge_adapter()
    assert_explained(model)


def test_an_adapter_that_is_no_change_of_weights_is_refused():
    model = peft.get_peft_model(fresh("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(pa.PathalgError, match="adds tokens"):
        pa.load(model)


@pytest.mark.parametrize("place", ["base", "adapter"])
def test_an_adapter_in_a_models_folder_or_in_its_own(place, tmp_path, monkeypatch):
    fresh("llama").save_pretrained(tmp_path / "base")
    model, folder = adapted(), tmp_path / place
    model.save_pretrained(folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": str(tmp_path / "base")})
    )
    assert_explained(folder, model)
    assert_explained(transformers_module(open_source(folder, hub_options()), torch.float32), model)

    state = load_file(tmp_path / "base" / "model.safetensors")
    save_file({k: t.clone() for k, t in state.items() if k != "model.norm.weight"}, tmp_path / "base/model.safetensors")
    with pytest.raises(pa.PathalgError, match="1 are missing"):
        pa.load(folder)
    monkeypatch.setattr("pathalg.loading.pretrained.find_spec", lambda name: None)
    with pytest.raises(pa.PathalgError, match="pip install peft"):
        pa.load(folder)


def test_an_adapter_on_the_hub_is_read_at_its_revision_and_its_model_at_its_own(tmp_path):
    model = adapted()
    model.peft_config["default"].base_model_name_or_path = "us/base"
    for name, saved, branch, commit in (("base", fresh("llama"), "main", "a" * 40), ("lora", model, "v2", "b" * 40)):
        repository = tmp_path / f"models--us--{name}"
        saved.save_pretrained(repository / "snapshots" / commit, save_embedding_layers=False)
        (repository / "refs").mkdir()
        (repository / "refs" / branch).write_text(commit)
    loaded = pa.load("us/lora", revision="v2", cache_dir=tmp_path, local_files_only=True)
    assert (loaded.name, loaded.revision) == ("us/lora", "b" * 40)
    assert_explained(loaded, model)


class Bridge(torch.nn.Module):
    """What is used of a TransformerLens 4 bridge, around a transformers model."""

    def __init__(self, inner, tampered):
        super().__init__()
        self.original_model, self.tampered, self.cfg = inner, tampered, type("Config", (), {"model_name": "bridge"})

    def tl_parameters(self):
        raise AssertionError("only families with fused QKV are read this way")

    def forward(self, ids, **_):
        return self.original_model(ids).logits * (1.05 if self.tampered else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bridge_is_checked_against_its_own_output(dtype):
    inner = fresh("llama", dtype)
    assert_explained(Bridge(inner, tampered=False), inner)
    with pytest.raises(NoFamily, match=r"its own output.*load the model by name"):
        pa.load(Bridge(inner, tampered=True))


class SplitBridge(torch.nn.Module):
    """A bridge around GPT-2. It has split the fused Q, K and V into weights of its own, which have since been
    edited, so the model inside it is out of date."""

    def __init__(self, edited):
        super().__init__()
        self.original_model, self.edited = tiny.oracle("gpt2"), edited
        sizes = {"n_layers": 2, "n_heads": 2, "d_model": 24, "d_head": 12, "d_mlp": 20, "n_ctx": 16, "d_vocab": 20}
        self.cfg = SimpleNamespace(model_name="bridge", normalization_type="LN", act_fn="gelu_new", **sizes)

    def tl_parameters(self):
        inner = self.edited.transformer
        state = {"embed.W_E": inner.wte.weight, "pos_embed.W_pos": inner.wpe.weight, "unembed.W_U": inner.wte.weight.T}
        state |= {"ln_final.w": inner.ln_f.weight, "ln_final.b": inner.ln_f.bias}
        for i, block in enumerate(inner.h):
            fused, out, mlp = block.attn.c_attn, block.attn.c_proj, block.mlp
            own = {"attn.W_O": out.weight.view(2, 12, 24), "attn.b_O": out.bias}
            for port, weight, bias in zip("QKV", fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True):
                own[f"attn.W_{port}"] = weight.unflatten(1, (2, 12)).transpose(0, 1)
                own[f"attn.b_{port}"] = bias.view(2, 12)
            for name, linear in (("in", mlp.c_fc), ("out", mlp.c_proj)):
                own |= {f"mlp.W_{name}": linear.weight, f"mlp.b_{name}": linear.bias}
            for name, norm in (("ln1", block.ln_1), ("ln2", block.ln_2)):
                own |= {f"{name}.w": norm.weight, f"{name}.b": norm.bias}
            state |= {f"blocks.{i}.{key}": tensor for key, tensor in own.items()}
        return state

    def forward(self, ids, **_):
        return self.edited(ids).logits


def test_a_bridge_that_has_split_its_fused_qkv_is_read_from_its_own_weights():
    edited = copy.deepcopy(tiny.oracle("gpt2"))
    edited.transformer.h[0].attn.c_attn.weight[:, 48:60] *= -1
    expected = edited(torch.tensor([tiny.IDS])).logits[0]
    assert (expected - tiny.logits("gpt2", tiny.IDS)).abs().max() > 0.1
    assert (our_logits(pa.load(SplitBridge(edited)), tiny.IDS) - expected).abs().max() < 1e-4
