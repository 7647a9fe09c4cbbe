find_package(nlohmann_json 3.10 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

hysparse_layer(checkpoint FOLDERS families gguf USES hysparse_plan)
target_link_libraries(hysparse_checkpoint PUBLIC nlohmann_json::nlohmann_json ${YAML_CPP_LIBRARIES})
target_include_directories(hysparse_checkpoint SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
