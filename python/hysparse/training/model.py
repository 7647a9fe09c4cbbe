"""The Transformers classes. `save_pretrained` writes the engine's checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from hysparse.error import Error
from hysparse.training.config import FULL, SLIDING, HySparseConfig
from hysparse.training.feed_forward import Dense, Experts, Routed, Router
from hysparse.training.layer import Attention, Context, Layer, Rotation, Scale, last, rms

IGNORED = -100  # a label that carries no loss
_CACHE = ALL_CACHE_NAMES[0]  # Transformers has renamed this argument


@dataclass
class HiddenOutput(BaseModelOutputWithPast):
    boundary: Tensor | None = None  # what the multi-token-prediction layer reads


@dataclass
class LogitsOutput(CausalLMOutputWithPast):
    mtp_logits: Tensor | None = None  # row i guesses token i + 2, so there is one row fewer than in `logits`
    mtp_loss: Tensor | None = None


def rows_needed(config: HySparseConfig, length: int, outputs: int, boundary_rows: int = 0) -> list[int]:
    """How many of the last rows must enter each layer, and leave the last one."""
    rows = [outputs]
    for layer in reversed(range(config.num_hidden_layers)):
        count = rows[0] + (config.sliding_window - 1 if config.has_window(layer) else 0)
        if layer in config.kv_bridge.values() or (config.layer_types[layer] == FULL and config.source(layer) is None):
            count = length
        rows.insert(0, max(count, boundary_rows) if layer == config.mtp_boundary else count)
    return [min(count, length) for count in rows]


def _context(config: HySparseConfig, start: int, stop: int, device: torch.device, **shared: Any) -> Context:
    positions = torch.arange(start, stop, device=device)
    thetas = config.rope_theta, config.global_rope_theta
    window, whole = (Rotation(theta, config.rotary_dim, positions) for theta in thetas)
    return Context(window, whole, **shared)


class HySparsePreTrainedModel(PreTrainedModel):
    config: HySparseConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Layer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["e_score_correction_bias"]  # noqa: RUF012
    _keys_to_ignore_on_load_missing = ["e_score_correction_bias"]  # noqa: RUF012

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # one made from the config would not know sparse layers

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        for weight in module.parameters(recurse=False):
            if isinstance(module, Router | Experts):
                initialization.normal_(weight, std=self.config.initializer_range)
            elif isinstance(module, Scale):
                initialization.ones_(weight)
            elif isinstance(module, Attention):
                initialization.zeros_(weight)
        for buffer in module.buffers(recurse=False):
            initialization.zeros_(buffer)


class HySparseModel(HySparsePreTrainedModel):
    def __init__(self, config: HySparseConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList()
        for index, kind in enumerate(config.layer_types):
            bridged, dense = config.source(index) is not None, index < config.first_k_dense_replace
            attention = Attention(config, kind, index, bridged=bridged, selects=config.selects(index))
            mlp = Dense(config.hidden_size, config.intermediate_size) if dense else Routed(config)
            self.layers.append(Layer(config, attention, mlp, config.residual_streams))
        self.norm = Scale(config.hidden_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        rows_to_keep: int = 0,
        key_bias: Tensor | None = None,
        **kwargs: Any,
    ) -> HiddenOutput:
        config = self.config
        if attention_mask is not None and (attention_mask[:, 1:] > attention_mask[:, :-1]).any():
            raise Error("only padding on the right is supported")
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get(_CACHE)
        if use_cache and cache is None:
            cache = DynamicCache()
        start, length = 0 if cache is None else cache.get_seq_length(), embeddings.shape[1]
        context = _context(config, start, start + length, embeddings.device, cache=cache, key_bias=key_bias)
        outputs = rows_to_keep or length
        rows = rows_needed(config, length, outputs, outputs + config.sliding_window - 1)

        streams = embeddings[:, :, None].expand(-1, -1, config.residual_streams, -1)
        selected, units = None, dict[int | None, Tensor]()
        for index, layer in enumerate(self.layers):
            streams, unit, selected = layer(
                streams, rows[index + 1], context, units.get(config.source(index)), selected
            )
            if index in config.kv_bridge.values() or index == config.mtp_boundary:
                units[index] = unit
        hidden = self.norm(rms(streams.sum(2), config.rms_norm_eps))
        return HiddenOutput(last_hidden_state=hidden, boundary=units.get(config.mtp_boundary), **{_CACHE: cache})


class NextTokenLayer(nn.Module):
    """Guesses the token after next, from the state at the decoders' boundary and the next token's embedding."""

    def __init__(self, config: HySparseConfig) -> None:
        super().__init__()
        self.config = config
        self.proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        attention = Attention(config, SLIDING, 0, bridged=False, selects=False)
        self.layer = Layer(config, attention, Dense(config.hidden_size, config.mtp_intermediate_size), streams=1)
        self.norm = Scale(config.hidden_size)

    def forward(self, boundary: Tensor, next_embeddings: Tensor, rows: int) -> Tensor:
        context = _context(self.config, 0, boundary.shape[1], boundary.device)  # a window has no use for the start
        streams, _, _ = self.layer((next_embeddings + self.proj(boundary))[:, :, None], rows, context, None, None)
        hidden: Tensor = self.norm(rms(streams.squeeze(2), self.config.rms_norm_eps))
        return hidden


def targets_of(labels: Tensor, rows: int) -> Tensor:
    """What the last rows should guess. The very last has no label left."""
    return functional.pad(labels, (0, 1), value=IGNORED)[:, 1:][:, -rows:]


def mean_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    targets = targets_of(labels, logits.shape[1]).flatten()
    wide = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    total = functional.cross_entropy(wide, targets, ignore_index=IGNORED, reduction="sum")
    return total / ((targets != IGNORED).sum().clamp(min=1) if count is None else count)


class HySparseForCausalLM(HySparsePreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: HySparseConfig) -> None:
        super().__init__(config)
        self.model = HySparseModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.mtp = None if config.mtp_boundary is None else NextTokenLayer(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        key_bias: Tensor | None = None,
        **kwargs: Any,
    ) -> LogitsOutput:
        """With `logits_to_keep`, each layer computes only the rows that so many last ones depend on.

        `key_bias`, [batch, length], is added to the score of each key in full layers. A bias of log n
        stands for n copies of a token, which imitates a longer context.
        """
        state = self.model(input_ids, attention_mask, rows_to_keep=logits_to_keep, key_bias=key_bias, **kwargs)
        logits = self.lm_head(state.last_hidden_state)
        loss = mtp_logits = mtp_loss = None
        if labels is not None:
            loss = mean_loss(logits, labels, kwargs.get("num_items_in_batch"))
            if self.mtp is not None and input_ids is not None and logits.shape[1] > 1:
                boundary = state.boundary[:, :-1]
                following = self.model.embed_tokens(last(input_ids, boundary.shape[1]))
                mtp_logits = self.lm_head(self.mtp(boundary, following, logits.shape[1] - 1))
                mtp_loss = mean_loss(mtp_logits, labels, kwargs.get("num_items_in_batch"))
        return LogitsOutput(
            loss=loss, logits=logits, mtp_logits=mtp_logits, mtp_loss=mtp_loss, **{_CACHE: state.get(_CACHE)}
        )


AutoModel.register(HySparseConfig, HySparseModel)
AutoModelForCausalLM.register(HySparseConfig, HySparseForCausalLM)
