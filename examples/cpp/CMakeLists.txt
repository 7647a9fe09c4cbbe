cmake_minimum_required(VERSION 3.22)
project(hysparse_example LANGUAGES CXX)

find_package(hysparse REQUIRED)

add_executable(ask ask.cpp)
target_link_libraries(ask PRIVATE hysparse::hysparse)
