cmake_minimum_required(VERSION 3.25)
project(oarlock LANGUAGES C CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(dialects)
add_subdirectory(runtime)
