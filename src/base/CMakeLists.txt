hysparse_layer(base USES Threads::Threads)
