hysparse_layer(engine USES hysparse_model hysparse_scheduler Threads::Threads)
