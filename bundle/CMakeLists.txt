# Builds a bundle's copy of the runtime, which needs no MLIR.
cmake_minimum_required(VERSION 3.25)
project(oarlock_bundle LANGUAGES C CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
# The machine's own nanobind may be older than the module needs.
find_package(nanobind CONFIG REQUIRED PATHS nanobind/cmake NO_DEFAULT_PATH)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_subdirectory(runtime)
# nanobind's own files build in a fraction of the time as one unit.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
add_subdirectory(runtime/python/native)

add_executable(run_on_zeros run_on_zeros.c)
target_link_libraries(run_on_zeros PRIVATE oarlock::runtime)

file(COPY runtime/python/oarlock_runtime DESTINATION python NO_SOURCE_PERMISSIONS)
set_target_properties(oarlock_runtime_native PROPERTIES
  UNITY_BUILD OFF
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/python/oarlock_runtime)
