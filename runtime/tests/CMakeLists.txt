# Declaring the type makes a relative path from the command line absolute, as FindPython needs.
if(DEFINED CACHE{Python_EXECUTABLE})
  set(Python_EXECUTABLE "" CACHE FILEPATH "The Python that writes the test artifacts")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

get_filename_component(root ${PROJECT_SOURCE_DIR} DIRECTORY)
add_test(NAME write_artifacts COMMAND Python::Interpreter ${root}/tests/runtime/hand_built.py .)
add_test(NAME write_gpu_artifacts COMMAND Python::Interpreter ${root}/tests/devices/gpu_built.py .)
add_test(NAME build_stand_in COMMAND Python::Interpreter ${root}/tests/devices/stand_in.py .)
set_tests_properties(write_artifacts write_gpu_artifacts build_stand_in PROPERTIES
  FIXTURES_SETUP artifacts
  ENVIRONMENT_MODIFICATION PYTHONPATH=path_list_prepend:${root}/compiler)
add_test(NAME write_checkpoints COMMAND Python::Interpreter ${root}/tests/weights/hand_bound.py .)
add_test(NAME write_sharded COMMAND Python::Interpreter ${root}/tests/ranks/sharded_plans.py .)
set_tests_properties(write_checkpoints write_sharded PROPERTIES
  FIXTURES_SETUP artifacts
  ENVIRONMENT_MODIFICATION
    PYTHONPATH=path_list_prepend:${root}/compiler:${root}/tests/runtime:${root}/tests/devices)

foreach(name api cores damage fuzzer gpu_calls gpu_image host_memory layout mesh npz plugin pool
    state weights)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE oarlock_objects)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED artifacts TIMEOUT 300)
endforeach()

# With the extra `mpi` of the same Python.
get_filename_component(programs ${Python_EXECUTABLE} DIRECTORY)
add_executable(test_ranks test_ranks.c)
target_link_libraries(test_ranks PRIVATE oarlock_objects)
add_test(NAME ranks COMMAND ${programs}/mpiexec -n 3 $<TARGET_FILE:test_ranks>)
set_tests_properties(ranks PROPERTIES FIXTURES_REQUIRED artifacts TIMEOUT 300
  ENVIRONMENT OARLOCK_MPI_LIBRARY=${programs}/../lib/libmpi.so.12)
# LeakSanitizer can misread the thread-local storage of a library opened at run time, and crash.
set_property(TEST ranks APPEND PROPERTY ENVIRONMENT ASAN_OPTIONS=intercept_tls_get_addr=0)

foreach(name api ranks)
  target_link_options(test_${name} PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc,--wrap=posix_memalign,--wrap=mmap)
endforeach()
target_sources(test_fuzzer PRIVATE fuzz_loader.c fuzz_mutator.c)
target_link_options(test_fuzzer PRIVATE LINKER:--wrap=mmap,--wrap=munmap)
if(OARLOCK_FUZZ)
  add_executable(fuzz_loader fuzz_loader.c fuzz_mutator.c)
  target_link_libraries(fuzz_loader PRIVATE oarlock_objects)
  target_link_options(fuzz_loader PRIVATE -fsanitize=fuzzer LINKER:--wrap=mmap,--wrap=munmap)
  target_compile_options(oarlock_objects PRIVATE -fsanitize=fuzzer-no-link)
  # Tracing each step of a hash would take most of the time, and teach the fuzzer nothing.
  set_property(SOURCE ../src/checksum.c DIRECTORY .. PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
  set_property(SOURCE fuzz_loader.c PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()
target_sources(test_npz PRIVATE ../tools/atomic_file.c ../tools/npy.c ../tools/npz.c ../tools/zip.c)
target_include_directories(test_npz PRIVATE ../tools)

# A working plug-in, and three with one fault each.
foreach(variant working newer_major short_table no_symbol)
  add_library(${variant} MODULE remote_device.c
    ../devices/cpu/imports.c ../devices/cpu/library.c ../devices/cpu/processor.c ../devices/cpu/program.c)
  target_include_directories(${variant} PRIVATE ../include ../devices)
  string(TOUPPER ${variant} macro)
  target_compile_definitions(${variant} PRIVATE ${macro})
  set_target_properties(${variant} PROPERTIES PREFIX "")
endforeach()
