# A static library of the sources in the current folder and in FOLDERS, named hysparse_<name>.
function(hysparse_layer name)
  cmake_parse_arguments(LAYER "" "" "FOLDERS;USES" ${ARGN})
  list(TRANSFORM LAYER_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${LAYER_FOLDERS})
  add_library(hysparse_${name} STATIC ${sources})
  target_include_directories(hysparse_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(hysparse_${name} PUBLIC ${LAYER_USES})
endfunction()

# A test executable of the sources in one folder of tests/. It runs in two halves, so that both cores stay busy.
function(hysparse_test folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE hysparse_test_support ${ARGN})
  foreach(half 0 1)
    add_test(NAME ${folder}_${half} COMMAND ${folder}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    # Recording long stacks for each allocation took a quarter of the time under ASan.
    set_tests_properties(${folder}_${half} PROPERTIES ENVIRONMENT
                         "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half};ASAN_OPTIONS=malloc_context_size=4")
  endforeach()
endfunction()

# CMake's unity builds leave CUDA out. Replaces the .cu files in a list with one for each folder, but for those that
# need Hopper.
function(hysparse_join_cuda_sources list)
  set(files ${${list}})
  foreach(source ${${list}})
    if(source MATCHES "([^/]+)/[^/]+\\.cu$")
      set(folder ${CMAKE_MATCH_1})
      if(NOT source MATCHES "_sm90\\.cu$")
        list(REMOVE_ITEM files ${source})
        list(APPEND folders ${folder})
        string(APPEND includes_${folder} "#include \"${source}\"\n")
      endif()
    endif()
  endforeach()
  list(REMOVE_DUPLICATES folders)
  foreach(folder ${folders})
    file(CONFIGURE OUTPUT unity_${folder}.cu CONTENT "${includes_${folder}}")
    list(APPEND files ${CMAKE_CURRENT_BINARY_DIR}/unity_${folder}.cu)
  endforeach()
  set(${list} ${files} PARENT_SCOPE)
endfunction()
