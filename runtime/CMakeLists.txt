cmake_minimum_required(VERSION 3.25)
project(oarlock_runtime VERSION 0.1.0 LANGUAGES C)

option(OARLOCK_BUILD_TESTS "Build the runtime's C tests" OFF)
option(OARLOCK_SANITIZE "Build the runtime under ASan and UBSan" OFF)
option(OARLOCK_FUZZ "With the tests, build the fuzzer of the loader, which needs clang" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT OARLOCK_SANITIZE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:-D_GNU_SOURCE;-Wall;-Wextra;-Wshadow;-Wno-format-truncation>")
if(OARLOCK_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)

# oar-run and the Python module link these objects directly, so neither has a library to find.
add_library(oarlock_objects OBJECT
  src/arguments.c
  src/artifact.c
  src/binding.c
  src/checksum.c
  src/context.c
  src/corruption.c
  src/device_tables.c
  src/driver.c
  src/dtype.c
  src/error.c
  src/executor.c
  src/expression.c
  src/fallback.c
  src/host_copies.c
  src/host_memory.c
  src/layout.c
  src/mesh.c
  src/model.c
  src/narrow_floats.c
  src/plan.c
  src/progress.c
  src/reader.c
  src/state.c
  src/variants.c
  src/generation/cache.c
  src/generation/generate.c
  src/generation/sampling.c
  src/generation/settings.c
  src/ranks/agreement.c
  src/ranks/checksums.c
  src/ranks/collective.c
  src/ranks/combine.c
  src/ranks/exchange.c
  src/ranks/flights.c
  src/ranks/host.c
  src/ranks/job.c
  src/ranks/membership.c
  src/ranks/mpi_library.c
  src/ranks/stages.c
  src/ranks/waiting.c
  src/weights/assembly.c
  src/weights/checkpoint.c
  src/weights/conversion.c
  src/weights/json.c
  src/weights/matching.c
  src/weights/placement.c
  src/weights/recipe.c
  devices/installation.c
  devices/cpu/cores.c
  devices/cpu/device.c
  devices/cpu/imports.c
  devices/cpu/library.c
  devices/cpu/pool.c
  devices/cpu/processor.c
  devices/cpu/program.c
  devices/cuda/batch.c
  devices/cuda/communicator.c
  devices/cuda/copier.c
  devices/cuda/device.c
  devices/cuda/gpu.c
  devices/cuda/graphs.c
  devices/cuda/program.c
  devices/cuda/queue.c
  devices/cuda/side_stream.c
  devices/cuda/staging.c
  devices/cuda/stopwatch.c
  devices/gpu/parameters.c
  devices/simt/device.c
  devices/simt/memory.c
  devices/simt/program.c
)
target_include_directories(oarlock_objects PUBLIC include src devices)
target_link_libraries(oarlock_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(oarlock_runtime SHARED)
add_library(oarlock::runtime ALIAS oarlock_runtime)
target_link_libraries(oarlock_runtime PRIVATE oarlock_objects)
target_include_directories(oarlock_runtime INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
set_target_properties(oarlock_runtime PROPERTIES OUTPUT_NAME oarlock EXPORT_NAME runtime)

add_executable(oar-run
  tools/atomic_file.c
  tools/npy.c
  tools/npz.c
  tools/oar_run.c
  tools/summary.c
  tools/zip.c
)
target_link_libraries(oar-run PRIVATE oarlock_objects)

if(OARLOCK_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(SKBUILD)
  add_subdirectory(python/native)
  # In a wheel, the Python package is also the prefix that C programs build against.
  set(prefix oarlock_runtime/)
  set(programs ${SKBUILD_SCRIPTS_DIR})
else()
  set(prefix "")
  set(programs bin)
endif()

install(TARGETS oarlock_runtime EXPORT oarlock
  LIBRARY DESTINATION ${prefix}lib
  INCLUDES DESTINATION ${prefix}include)
install(TARGETS oar-run RUNTIME DESTINATION ${programs})
install(FILES include/oarlock.h include/oarlock_device.h include/oarlock_gpu.h
  DESTINATION ${prefix}include)
install(EXPORT oarlock NAMESPACE oarlock:: FILE oarlock-config.cmake
  DESTINATION ${prefix}lib/cmake/oarlock)
