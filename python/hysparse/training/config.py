"""The model's shape, with the keys of docs/formats.md."""

from dataclasses import field
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig

from hysparse.error import Error

SLIDING, FULL, SPARSE = "sliding_attention", "full_attention", "sparse_attention"


@strict
class HySparseConfig(PreTrainedConfig):
    model_type = "hysparse"

    vocab_size: int = 264
    hidden_size: int = 256
    layer_types: list[str] = field(default_factory=lambda: [SLIDING, FULL, SLIDING, FULL, SPARSE])
    kv_bridge: dict[Any, int] = field(default_factory=dict)
    num_attention_heads: int = 4
    num_key_value_heads: int = 1
    head_dim: int = 64
    v_head_dim: int = 0  # as head_dim
    attention_gate: str = "head"
    sliding_window: int = 128
    rotary_dim: int = 32
    rope_theta: float | int = 10000.0
    global_rope_theta: float | int | None = None
    sparse_top_k: int = 1024
    sparse_block_size: int = 1
    sparse_local: str = "forced"
    residual_streams: int = 1
    first_k_dense_replace: int = 0
    intermediate_size: int = 0
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    mtp_boundary: int | None = None
    mtp_intermediate_size: int = 0
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: int = 2097152
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if kwargs.pop("rope_scaling", None) or kwargs.pop("rope_parameters", None):
            raise Error("training does not support rope_scaling: set global_rope_theta instead")
        kwargs.pop("num_hidden_layers", None)
        self.kv_bridge = {str(layer): source for layer, source in self.kv_bridge.items()}
        self.v_head_dim = self.v_head_dim or self.head_dim
        if not self.num_experts:
            self.first_k_dense_replace = self.num_hidden_layers
            self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        super().__post_init__(**kwargs)

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layer_types)

    def source(self, layer: int) -> int | None:
        """The earlier layer whose input gives this one's keys and values."""
        return self.kv_bridge.get(str(layer))

    def has_window(self, layer: int) -> bool:
        kind = self.layer_types[layer]
        return kind == SLIDING or (kind == SPARSE and self.sparse_local == "gated")

    def selects(self, layer: int) -> bool:
        later = [kind for kind in self.layer_types[layer + 1 :] if kind != SLIDING]
        return self.layer_types[layer] == FULL and later[:1] == [SPARSE]

    def validate_layer_type(self) -> None:
        kinds = self.layer_types
        if not kinds or not set(kinds) <= {SLIDING, FULL, SPARSE}:
            raise ValueError(f"layer_types must list {SLIDING}, {FULL} or {SPARSE} for each layer")
        if SPARSE in kinds and FULL not in kinds[: kinds.index(SPARSE)]:
            raise ValueError(f"{SPARSE} needs a {FULL} layer before it")
        full_layers = {str(layer) for layer, kind in enumerate(kinds) if kind == FULL}
        for layer, source in self.kv_bridge.items():
            if layer not in full_layers or not 0 <= source < int(layer):
                raise ValueError(f"kv_bridge must map full layers to earlier layers, not {layer} to {source}")
        if self.mtp_boundary is not None and not 0 <= self.mtp_boundary < len(kinds):
            raise ValueError(f"mtp_boundary must be a layer's index, not {self.mtp_boundary}")

    def validate_attention(self) -> None:
        sizes = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        for name in (*sizes, "sliding_window", "sparse_top_k", "sparse_block_size", "residual_streams"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.rotary_dim % 2 or not 0 <= self.rotary_dim <= self.head_dim:
            raise ValueError("rotary_dim must be even, and at most head_dim")
        if self.sparse_top_k % self.sparse_block_size:
            raise ValueError("sparse_top_k must be a multiple of sparse_block_size")
        if self.sparse_local not in ("forced", "gated", "none"):
            raise ValueError("sparse_local must be forced, gated or none")
        if self.attention_gate not in ("head", "element"):
            raise ValueError("attention_gate must be head or element")

    def validate_feed_forward(self) -> None:
        if self.first_k_dense_replace > 0 and self.intermediate_size < 1:
            raise ValueError("dense layers need an intermediate_size")
        if self.mtp_boundary is not None and self.mtp_intermediate_size < 1:
            raise ValueError("mtp_boundary needs an mtp_intermediate_size")
        routed = self.first_k_dense_replace < self.num_hidden_layers
        if routed and not (0 < self.num_experts_per_tok <= self.num_experts and self.moe_intermediate_size > 0):
            raise ValueError("experts need a moe_intermediate_size, and num_experts_per_tok from 1 to num_experts")


AutoConfig.register(HySparseConfig.model_type, HySparseConfig)
