hysparse_layer(compress USES hysparse_engine)
