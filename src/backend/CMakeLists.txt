hysparse_layer(backend FOLDERS reference USES hysparse_plan ${CMAKE_DL_LIBS})

if(HYSPARSE_CPU)
  add_subdirectory(cpu)
endif()
if(HYSPARSE_CUDA)
  add_subdirectory(cuda)
endif()
