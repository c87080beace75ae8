nanobind_add_module(oarlock_runtime_native NB_DOMAIN oarlock_runtime
  module.cpp devices.cpp dlpack_dtypes.cpp generation.cpp gpu_outputs.cpp input_view.cpp job.cpp
  output_allocator.cpp parameters.cpp)
set_target_properties(oarlock_runtime_native PROPERTIES OUTPUT_NAME _native)
target_link_libraries(oarlock_runtime_native PRIVATE oarlock_objects)
# Otherwise its calls could bind to the liboarlock.so of another release, in a program that has both.
target_link_options(oarlock_runtime_native PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS oarlock_runtime_native LIBRARY DESTINATION oarlock_runtime)
