hysparse_layer(base)
