# A small HySparse2 over bytes that learns this project's manual: hysparse train examples/train.yaml
output: small-model
data:
  files: [../docs/*.md, ../README.md]
model:
  hidden_size: 64
  intermediate_size: 192
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention, sparse_attention]
  kv_bridge: {3: 1}
  num_attention_heads: 2
  head_dim: 32
  rotary_dim: 16
  sliding_window: 32
  sparse_top_k: 32
  mtp_boundary: 3
  mtp_intermediate_size: 128
optimizer: {lr: 1e-2, adam_lr: 1e-2}
stages:
  - {steps: 250, length: 128, batch: 8}
  - {steps: 50, length: 512, batch: 2}
log_every: 25
save_every: 100
