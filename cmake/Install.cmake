# The C++ package: `find_package(hysparse)` gives the target hysparse::hysparse.
include(CMakePackageConfigHelpers)

# The library opens its back ends from its own folder, so they are always installed together.
set(HYSPARSE_LIBRARIES hysparse)
foreach(module hysparse_cpu hysparse_cuda)
  if(TARGET ${module})
    list(APPEND HYSPARSE_LIBRARIES ${module})
    install(TARGETS ${module} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()

target_compile_features(hysparse INTERFACE cxx_std_20)
install(TARGETS hysparse EXPORT hysparse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/hysparse TYPE INCLUDE)
install(DIRECTORY python/hysparse/models/ python/hysparse/policies DESTINATION ${CMAKE_INSTALL_DATADIR}/hysparse)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hysparse)
install(EXPORT hysparse NAMESPACE hysparse:: FILE hysparseConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(hysparseConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/hysparseConfigVersion.cmake DESTINATION ${package_folder})
