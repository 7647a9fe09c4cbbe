# A HySparse2 with one full layer, to leave a second look-up to its sparse layers. See README.md.
output: comparison-cycles
cuda_graph: true

model:
  hidden_size: 128
  intermediate_size: 128
  layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention, sparse_attention, sparse_attention]
  kv_bridge: {3: 2}
  num_attention_heads: 4
  num_key_value_heads: 1
  head_dim: 32
  rotary_dim: 16
  sliding_window: 16
  sparse_top_k: 32

optimizer: {lr: 2e-3, adam_lr: 4e-3, warmup: 0.02, decay: 0.3}

data: {generator: cycles.py:mixture}
stages:
  - {steps: 300, length: 80, batch: 96, data: {generator: cycles.py:mixture, options: {basics: true}}}
  - {steps: 600, length: 80, batch: 96}
  - {steps: 300, length: 160, batch: 48}
  - {steps: 400, length: 480, batch: 16}
