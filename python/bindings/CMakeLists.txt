find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS attention.cpp calibration.cpp module.cpp)
target_link_libraries(_native PRIVATE hysparse)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN)
add_dependencies(_native ${HYSPARSE_LIBRARIES})

install(TARGETS _native ${HYSPARSE_LIBRARIES} LIBRARY DESTINATION hysparse COMPONENT python EXCLUDE_FROM_ALL)
