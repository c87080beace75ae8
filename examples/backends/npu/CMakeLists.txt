cmake_minimum_required(VERSION 3.25)
project(oarlock_npu LANGUAGES C CXX)

find_package(oarlock_dialects CONFIG REQUIRED)
oarlock_add_extension(npu_dialect
  ODS dialect/Npu.td DIALECT npu SOURCES dialect/Npu.cpp dialect/Allocate.cpp)
# It sees a few dozen ops for each kernel, so optimizing it would only slow the build.
target_compile_options(npu_dialect PRIVATE -O0)

find_package(oarlock CONFIG REQUIRED)
add_library(npu_device MODULE device/chip.c device/device.c)
target_include_directories(npu_device PRIVATE
  $<TARGET_PROPERTY:oarlock::runtime,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(npu_device PRIVATE -std=c11 -Wall -fvisibility=hidden)

install(TARGETS npu_dialect npu_device LIBRARY DESTINATION oarlock_npu)
