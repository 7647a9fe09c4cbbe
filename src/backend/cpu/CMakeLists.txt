file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(hysparse_cpu MODULE ${sources})
# Highway includes this file once for each instruction set.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Sanitizers test only the tuned kernels. With AVX2 as its baseline, Highway leaves the portable ones out.
if(sanitizers AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "-march=haswell;-maes")
endif()
target_link_libraries(hysparse_cpu PRIVATE hysparse_backend hwy::hwy Threads::Threads)
