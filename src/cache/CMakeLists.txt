find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

hysparse_layer(cache USES hysparse_backend)
target_include_directories(hysparse_cache PRIVATE ${XXHASH_INCLUDE_DIR})
