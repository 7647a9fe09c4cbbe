# The small HySparse2 of README.md. compare.py trains it beside the variants of variants.yaml.
output: comparison-hysparse2
cuda_graph: true

model:
  hidden_size: 128
  intermediate_size: 256
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention, sparse_attention, sparse_attention]
  kv_bridge: {3: 1}
  num_attention_heads: 4
  num_key_value_heads: 1
  head_dim: 32
  rotary_dim: 16
  sliding_window: 16
  sparse_top_k: 16

optimizer: {lr: 4e-3, adam_lr: 8e-3, warmup: 0.02, decay: 0.3}

data: {generator: tasks.py:mixture}
stages:
  - {steps: 400, length: 64, batch: 128, data: {generator: tasks.py:mixture, options: {hints: true}}}
  - {steps: 400, length: 192, batch: 44}
  - {steps: 700, length: 512, batch: 16}
