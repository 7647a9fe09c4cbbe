foreach(name attention product sparse)
  add_executable(${name}_bench ${name}_bench.cpp)
  target_link_libraries(${name}_bench PRIVATE hysparse_backend)
endforeach()

add_executable(engine_bench engine_bench.cpp)
target_link_libraries(engine_bench PRIVATE hysparse_bench)
