# A small model of bytes with a multi-token-prediction layer, for speculation.py:
#   hysparse train bench/speculation.yaml 'data.files=[/usr/lib/python3.12/*.py]'
output: speculation-model
tokenizer: ../python/hysparse/models/needle-4m
model:
  hidden_size: 192
  intermediate_size: 256
  layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
                sliding_attention, full_attention, sparse_attention, sparse_attention, full_attention,
                sparse_attention, sparse_attention]
  kv_bridge: {6: 3, 9: 3}
  num_attention_heads: 2
  sparse_top_k: 128
  mtp_boundary: 6
  mtp_intermediate_size: 256
stages:
  - {steps: 800, length: 512, batch: 64}
cuda_graph: true
log_every: 100
save_dtype: bfloat16
