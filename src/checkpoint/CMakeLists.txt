hysparse_layer(checkpoint FOLDERS families gguf USES hysparse_plan)
target_link_libraries(hysparse_checkpoint PUBLIC nlohmann_json::nlohmann_json ${YAML_CPP_LIBRARIES})
target_include_directories(hysparse_checkpoint SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
