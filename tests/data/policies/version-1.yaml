version: 1
warmup_tokens: 48
strategy: dynamic
min_layers: 16
max_layers: 36
exit_criteria:
  last_tokens: 24
  decode: true
  mutual_information_gain: 0.4
  check_every: 4
  estimates:
    16: [7.5, 0.25, 1.125]
    20: [3, -0.5, 1]
attention:
  entropy_threshold: 0.5
  max_head_skip_ratio: 0.7
  first_tokens: 2
  recent_tokens: 200
  frozen_heads:
    0: [1, 2]
selection:
  anchors: [2, 11]
  max_tokens: 900
  recent_tokens: 100
  prefill: true
  share: 0.1
  min_tokens: 30
  entropy_weight: 0.5
  edge_boost: 1.5
  heads:
    3: [2, 0, 1]
ffn:
  activation_threshold: 0.3
  max_neuron_skip_ratio: 0.7
  group_size: 16
  predictor: "version-1.predictor.safetensors"
  expert_mass: 0.9
  prefill: false
fallback:
  min_confidence: 0.6
  layer: 8
  entropy: [0.2, 0.6]
  change: [0.1, 0.5]
model:
  name: "example"
  layers: 40
  fingerprint: "12e45"
calibration:
  dataset: "docs.jsonl"
  sample_count: 16
  bucket_size: 256
