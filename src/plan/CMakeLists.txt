hysparse_layer(plan USES hysparse_base)
