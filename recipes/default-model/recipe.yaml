# The bundled model, from random weights. README.md explains it.
#   hysparse train recipes/default-model/recipe.yaml
output: needle-4m
cuda_graph: true
compile: true
workers: 5
log_every: 100
save_dtype: bfloat16

model:
  vocab_size: 264
  hidden_size: 256
  layer_types: [sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention,
                full_attention, sparse_attention, full_attention, sparse_attention]
  kv_bridge: {5: 2, 7: 2}
  num_attention_heads: 4
  num_key_value_heads: 1
  head_dim: 64
  sliding_window: 128
  rotary_dim: 32
  sparse_top_k: 256
  residual_streams: 4
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  shared_expert_intermediate_size: 128

optimizer: {lr: 3e-3, adam_lr: 4e-3, weight_decay: 0.05, warmup: 0.002, decay: 0.8}

stages:
  # Copying and looking up, in short rows. A document puts facts beyond the windows, where only full layers reach.
  - steps: 500
    length: 384
    batch: 48
    data:
      generator: conversations.py:conversations
      options: &options {filler_bias: 10.5, ramp: 0.22, near_misses: 0.3, document: 256}
  # More facts, further off and most of them much alike, against filler that comes to count up to e^10.5 times.
  - steps: 8500
    length: 768
    batch: 32
    data:
      generator: conversations.py:conversations
      options: {<<: *options, near_misses: 0.55, document: 1024}
