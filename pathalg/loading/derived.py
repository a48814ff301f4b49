"""A transformers model that no family file describes. Its layers are derived from its own code, and then checked."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from pathalg import memory
from pathalg.errors import NoFamily, PathalgError
from pathalg.files import reason
from pathalg.isolation import plain_torch
from pathalg.layers.contract import Cache
from pathalg.layers.derived.network import DerivedNetwork, derived_network
from pathalg.layers.derived.tape import Underivable
from pathalg.layers.network import Network
from pathalg.layers.transformer import embed, forward
from pathalg.layers.weights import Weights
from pathalg.loading import probe
from pathalg.loading.adapters import unwrapped
from pathalg.loading.checkpoint import parse_device, parse_dtype
from pathalg.loading.origin import Origin
from pathalg.loading.tampering import hooks
from pathalg.model.examples import Tokens
from pathalg.model.rules import CONTRAST
from pathalg.text import visible

NO_LIMIT = 2**20  # tokens, for a model whose config gives no context length
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")


@dataclass(frozen=True, kw_only=True)
class DerivedOrigin(Origin):
    module: Any  # our own
    latest: dict[tuple[torch.dtype, torch.device], Weights] = field(default_factory=dict)

    @property
    def network(self) -> Network[Any]:
        if not self.latest:
            self.assembled(parse_dtype(self.dtype), parse_device(self.device))
        return next(iter(self.latest.values())).network

    @property
    def default_start_token(self) -> int | None:
        return None

    @plain_torch()
    def assembled(self, dtype: torch.dtype, device: torch.device) -> Weights:
        """The module keeps the type that it was loaded in, and only the arithmetic takes another."""
        key = torch.promote_types(dtype, torch.float32), device
        if key not in self.latest:
            module = self.module if self.module.device == device else copy.deepcopy(self.module).to(device)
            weights = _derived(module, self.config.name, torch.empty(0, dtype=key[0], device=device))
            self.latest.clear()
            self.latest[key] = weights
        return self.latest[key]

    def __getstate__(self) -> dict[str, Any]:
        """Tapes hold functions, which cannot be pickled, so a copy records its own."""
        return vars(self) | {"latest": {}}


@plain_torch()
def own_copy(model: Any, name: str) -> Any:
    """A model in memory, with its hooks and whatever else was changed in it, but without wrappers if that is the same.

    Its weights are copied too, unless they would not fit twice.
    """
    probe.check_causal(model, name)
    try:
        plain = unwrapped(model)
    except NoFamily:  # an adapter that cannot be merged is more code to follow
        plain = model
    if len(list(hooks(plain))) != len(list(hooks(model))):
        plain = model
    size = sum(weight.nbytes for weight in plain.parameters())
    shared = {} if memory.fits(size, model.device) else {id(w): w for w in plain.parameters()}
    try:
        twin = copy.deepcopy(plain, shared).eval()
    except Exception as error:  # a hook may hold anything
        raise PathalgError(f"{name} cannot be copied ({visible(reason(error))[:200]}): load it by name") from None
    probe.with_plain_attention(twin)
    ids = _ordinary_ids(twin, probe.PROBE_TOKENS)
    if probe.gap_between(*(probe.own_logits(each, ids, model.device) for each in (twin, model))) > probe.TOLERANCE:
        raise PathalgError(f"a copy of {name} gives other logits than it does: remove any hook that keeps a state")
    return twin


def _context(module: Any) -> int:
    config = module.config.get_text_config()
    sizes = (getattr(config, name, None) for name in _CONTEXT_FIELDS)
    return next((size for size in sizes if type(size) is int and size > 0), NO_LIMIT)


def _ordinary_ids(module: Any, count: int, seed: int = 1) -> list[int]:
    """The ends of a vocabulary hold special tokens, such as those that stand for images."""
    size, random = len(module.get_input_embeddings().weight), torch.Generator().manual_seed(seed)
    return torch.randint(size // 8, size - size // 4, (min(count, _context(module) - 2),), generator=random).tolist()


def _derived(module: Any, name: str, like: torch.Tensor) -> Weights:
    """The derivation is tried on other tokens than it was recorded on: against the module's own logits, and then each
    layer's linear map against the change in its output."""
    ids = _ordinary_ids(module, probe.PROBE_TOKENS // 2)
    theirs = probe.own_logits(module, ids, like.device)
    if not bool(theirs.isfinite().all()):
        raise PathalgError(f"{name} gives NaN or infinite logits: use an earlier or a fresh checkpoint")
    shorter = probe.own_logits(module, ids[:-3], like.device)
    in_batch = probe.own_logits(module, ids, like.device, rows=2)
    gaps = probe.gap_between(shorter, theirs[:-3]), probe.gap_between(in_batch, theirs)
    plain_up_to = _rotary_switch(module) if max(gaps) <= probe.TOLERANCE else 0  # a hook may heed the length or the row
    network: DerivedNetwork | None = None
    try:
        network = derived_network(module, like, _context(module), plain_up_to)
        weights = Weights(network, like.dtype, like.device)
        if (gap := probe.disagreement(weights, ids, theirs)) > probe.TOLERANCE:
            raise Underivable(f"its operators give other logits when they are run again, by {gap:.1%} of their spread")
        other = ids[:2] + _ordinary_ids(module, len(ids) - 2, seed=2)
        embedded = embed(weights, [[Tokens.plain(tuple(ids))], [Tokens.plain(tuple(other))]], [0])

        def check(caches: list[Cache]) -> None:
            for cache in caches:
                cache.layer.linearise(cache, embedded.slots, CONTRAST, ())

        forward(network, embedded, check)
        network.derivation.checked = True
    except (PathalgError, RuntimeError, LookupError, TypeError, ValueError) as error:  # as operators raise
        cause = visible(reason(error))[:300]
        if network is not None and network.derivation.peeks:
            cause += f". It reads values in Python, at {network.derivation.peeks[0]}"
        raise PathalgError(
            f"{name} cannot be split into exact paths: {cause}. Undo any change to that module, or use another model"
        ) from error
    return weights


def _rotary_switch(module: Any) -> int:
    """The length beyond which LongRoPE turns every position by other angles."""
    config = module.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    settings = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    default = getattr(config, "original_max_position_embeddings", 0)
    limits = (s.get("original_max_position_embeddings", default) for s in settings if s.get("rope_type") == "longrope")
    return min(limits, default=NO_LIMIT)
