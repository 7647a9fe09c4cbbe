# For each experiment, what each variant changes in the model of its recipe.
recipe.yaml:
  HySparse2: {}
  HySparse2, blocks of 8: {sparse_block_size: 8}
  HySparse2, gated window: {sparse_local: gated}
  HySparse2, no window: {sparse_local: none}
  HySparse2, no bridge: {kv_bridge: {}}
  HySparse:
    <<: &baseline {kv_bridge: {}, global_rope_theta: 10000, num_key_value_heads: 2}
    layer_types: [full_attention, sparse_attention, sparse_attention, full_attention, sparse_attention, sparse_attention]
    sparse_block_size: 8
    sparse_local: gated
  Hybrid SWA:
    <<: *baseline
    layer_types: [sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention, sliding_attention]
  Full attention:
    <<: *baseline
    layer_types: [full_attention, full_attention, full_attention, full_attention, full_attention, full_attention]

cycles.yaml:
  HySparse2: {}
  HySparse2, blocks of 8: {sparse_block_size: 8}
  HySparse2, gated window: {sparse_local: gated}
  HySparse2, no window: {sparse_local: none}
  Hybrid SWA:
    <<: *baseline
    layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention]
  Full attention:
    <<: *baseline
    layer_types: [full_attention, full_attention, full_attention, full_attention, full_attention, full_attention]
