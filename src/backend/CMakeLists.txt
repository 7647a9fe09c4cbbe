hysparse_layer(backend FOLDERS reference USES hysparse_plan ${CMAKE_DL_LIBS})

if(HYSPARSE_CPU AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu/CMakeLists.txt)
  add_subdirectory(cpu)
endif()
if(HYSPARSE_CUDA AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt)
  add_subdirectory(cuda)
endif()
