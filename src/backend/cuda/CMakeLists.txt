find_package(CUDAToolkit 12.4 REQUIRED)

option(HYSPARSE_CUDA_AMPERE "Also build the cuda back end for Ampere and Ada, which doubles its build time" ON)

# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
if(HYSPARSE_UNITY)
  hysparse_join_cuda_sources(sources)
endif()
add_library(hysparse_cuda MODULE ${sources})
target_link_libraries(hysparse_cuda PRIVATE hysparse_plan CUDA::cudart_static CUDA::cublasLt)
target_compile_options(hysparse_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
set_target_properties(hysparse_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                                               INSTALL_RPATH_USE_LINK_PATH ON)
# Where pip puts cuBLAS 13 and 12, for a machine with only the driver.
set_property(TARGET hysparse_cuda APPEND PROPERTY INSTALL_RPATH $ORIGIN/../nvidia/cu13/lib $ORIGIN/../nvidia/cublas/lib)

# A file named *_sm90.cu needs Hopper. The rest run on Ampere and later: as machine code on Ampere, Ada and
# Hopper, and through PTX on anything newer.
list(FILTER sources INCLUDE REGEX "\\.cu$")
foreach(source ${sources})
  if(source MATCHES "_sm90\\.cu$")
    set(targets -gencode=arch=compute_90a,code=sm_90a)
  else()
    set(targets -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_90,code=compute_90)
    if(HYSPARSE_CUDA_AMPERE)
      list(APPEND targets -gencode=arch=compute_80,code=sm_80)
    endif()
  endif()
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${targets}")
endforeach()
