# A static library of the sources in the current folder and in FOLDERS, named hysparse_<name>.
function(hysparse_layer name)
  cmake_parse_arguments(LAYER "" "" "FOLDERS;USES" ${ARGN})
  list(TRANSFORM LAYER_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${LAYER_FOLDERS})
  add_library(hysparse_${name} STATIC ${sources})
  target_include_directories(hysparse_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(hysparse_${name} PUBLIC ${LAYER_USES})
endfunction()

# A test executable of the sources in one folder of tests/.
function(hysparse_test folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(${folder}_test ${sources})
    target_link_libraries(${folder}_test PRIVATE hysparse_test_support ${ARGN})
    add_test(NAME ${folder} COMMAND ${folder}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endfunction()
