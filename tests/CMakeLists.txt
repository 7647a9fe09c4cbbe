find_package(GTest REQUIRED)

# Tests take longer to optimise than to run.
add_compile_options(-O1)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(hysparse_test_support STATIC ${support_sources})
target_include_directories(hysparse_test_support PUBLIC .)
target_link_libraries(hysparse_test_support PUBLIC hysparse_backend GTest::gtest_main)

hysparse_test(backend)
hysparse_test(checkpoint hysparse_compress GTest::gmock)
hysparse_test(plan hysparse_checkpoint hysparse_scheduler)
hysparse_test(cache hysparse_cache)
hysparse_test(engine hysparse_engine)

# These compute almost nothing themselves.
foreach(folder checkpoint plan cache)
  target_compile_options(${folder}_test PRIVATE -O0)
endforeach()
