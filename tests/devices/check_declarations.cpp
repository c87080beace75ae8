// Compiles only if the runtime's declarations of the driver API agree with NVIDIA's cuda.h.

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <stdalign.h>
#include <string_view>
#include <type_traits>

namespace own {
#include "cuda/declarations.h"
}

// The list of functions, read with NVIDIA's types, must give NVIDIA's prototypes and symbols.
#define SYMBOL_OF(name) #name
#define CHECK_FUNCTION(name, suffix, parameters)                                                   \
  static_assert(std::is_same_v<decltype(name), CUresult parameters>, #name);                       \
  static_assert(std::string_view(SYMBOL_OF(name)) == #name suffix, #name);
OAR_CUDA_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_CONSTANT(name, value) static_assert(::name == value, #name);
OAR_CUDA_CONSTANTS(CHECK_CONSTANT)

#define EXPANDED(macro) SYMBOL_OF(macro)
static_assert(std::string_view(EXPANDED(CU_STREAM_LEGACY)) == EXPANDED(OAR_CUDA_LEGACY_STREAM));

#define CHECK_TYPE(type)                                                                           \
  static_assert(sizeof(own::type) == sizeof(::type) && alignof(own::type) == alignof(::type),      \
                #type);
CHECK_TYPE(CUdevice)
CHECK_TYPE(CUdeviceptr)
CHECK_TYPE(CUcontext)
CHECK_TYPE(CUevent)
CHECK_TYPE(CUfunction)
CHECK_TYPE(CUgraph)
CHECK_TYPE(CUgraphExec)
CHECK_TYPE(CUgraphNode)
CHECK_TYPE(CUmodule)
CHECK_TYPE(CUstream)
CHECK_TYPE(CUresult)
CHECK_TYPE(CUdevice_attribute)
CHECK_TYPE(CUfunction_attribute)
CHECK_TYPE(CUpointer_attribute)
CHECK_TYPE(CUstreamCaptureMode)
CHECK_TYPE(CUtensorMapDataType)
CHECK_TYPE(CUtensorMapFloatOOBfill)
CHECK_TYPE(CUtensorMapInterleave)
CHECK_TYPE(CUtensorMapL2promotion)
CHECK_TYPE(CUtensorMapSwizzle)
CHECK_TYPE(CUtensorMap)
CHECK_TYPE(CUDA_KERNEL_NODE_PARAMS)

#define CHECK_FIELD(field)                                                                         \
  static_assert(offsetof(own::CUDA_KERNEL_NODE_PARAMS, field) ==                                   \
                    offsetof(::CUDA_KERNEL_NODE_PARAMS, field),                                    \
                #field);
CHECK_FIELD(func)
CHECK_FIELD(gridDimX)
CHECK_FIELD(gridDimY)
CHECK_FIELD(gridDimZ)
CHECK_FIELD(blockDimX)
CHECK_FIELD(blockDimY)
CHECK_FIELD(blockDimZ)
CHECK_FIELD(sharedMemBytes)
CHECK_FIELD(kernelParams)
CHECK_FIELD(extra)
CHECK_FIELD(kern)
CHECK_FIELD(ctx)
