find_package(hwy REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(hysparse_cpu MODULE ${sources})
# Highway includes this file once for each instruction set.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(hysparse_cpu PRIVATE hysparse_backend hwy::hwy Threads::Threads)
