hysparse_layer(compress FOLDERS calibration USES hysparse_engine)
