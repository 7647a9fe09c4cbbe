hysparse_layer(bench USES hysparse_compress)
