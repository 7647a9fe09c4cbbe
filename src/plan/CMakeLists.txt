hysparse_layer(plan FOLDERS sublayers USES hysparse_base)
