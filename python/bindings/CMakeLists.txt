execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS attention.cpp calibration.cpp module.cpp)
target_link_libraries(_native PRIVATE hysparse)
add_dependencies(_native ${HYSPARSE_LIBRARIES})

install(TARGETS _native ${HYSPARSE_LIBRARIES} LIBRARY DESTINATION hysparse COMPONENT python EXCLUDE_FROM_ALL)

# The wheel takes along the libraries that a system need not have, and their licences.
foreach(library yaml-cpp hwy::hwy)
  if(TARGET ${library}::${library})
    set(library ${library}::${library})
  endif()
  if(TARGET ${library})
    get_target_property(type ${library} TYPE)
  endif()
  if(TARGET ${library} AND type STREQUAL "SHARED_LIBRARY")
    install(FILES $<TARGET_FILE:${library}> RENAME $<TARGET_SONAME_FILE_NAME:${library}>
            DESTINATION hysparse COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endforeach()
foreach(package libyaml-cpp-dev libhwy-dev)
  install(FILES /usr/share/doc/${package}/copyright RENAME ${package}.txt
          DESTINATION hysparse/licenses COMPONENT python EXCLUDE_FROM_ALL OPTIONAL)
endforeach()
