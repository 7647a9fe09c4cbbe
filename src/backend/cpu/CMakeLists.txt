find_package(dnnl REQUIRED)
find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(hysparse_cpu MODULE ${sources})
target_link_libraries(hysparse_cpu PRIVATE hysparse_backend DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX Threads::Threads)
