hysparse_layer(scheduler USES hysparse_plan)
