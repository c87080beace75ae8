cmake_minimum_required(VERSION 3.25)
project(oarlock_opencl LANGUAGES C)

find_package(oarlock CONFIG REQUIRED)
find_package(OpenCL 1.2 REQUIRED)
find_package(Threads REQUIRED)

add_library(opencl_device MODULE device/device.c device/program.c device/queue.c)
target_include_directories(opencl_device PRIVATE
  $<TARGET_PROPERTY:oarlock::runtime,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(opencl_device PRIVATE -std=c11 -Wall -Wextra -fvisibility=hidden)
target_link_libraries(opencl_device PRIVATE OpenCL::OpenCL Threads::Threads)
# A driver's threads outlive its contexts, so it must never be unloaded.
target_link_options(opencl_device PRIVATE -Wl,-z,nodelete)

install(TARGETS opencl_device LIBRARY DESTINATION oarlock_opencl)
