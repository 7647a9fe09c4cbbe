hysparse_layer(backend FOLDERS reference USES hysparse_plan ${CMAKE_DL_LIBS})
# The plain loops run on one thread, and are most of the tests' time.
if(HYSPARSE_SANITIZE_THREADS)
  target_compile_options(hysparse_backend PRIVATE -fno-sanitize=thread)
  target_compile_options(hysparse_base PRIVATE -fno-sanitize=thread)
endif()

if(HYSPARSE_CPU)
  add_subdirectory(cpu)
endif()
if(HYSPARSE_CUDA)
  add_subdirectory(cuda)
endif()
