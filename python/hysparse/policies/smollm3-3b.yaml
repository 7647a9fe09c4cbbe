# Found by `hysparse calibrate` at 64k tokens. docs/figures.md has the command, and what it saves and costs.
version: 1
warmup_tokens: 64
selection:
  anchors: [0, 4, 11]
  pooled: true
  max_tokens: 4096
  recent_tokens: 512
  prefill: {share: 0.2, min_tokens: 3232, max_tokens: 1048576, recent_tokens: 256, edge_boost: 1, last_tokens: 128}
model:
  name: "HuggingFaceTB/SmolLM3-3B"
  layers: 36
  norm_fingerprint: "b6217a92fef766b3"
