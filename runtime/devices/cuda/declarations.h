/* The part of the CUDA 13 driver API that the device uses, so that building needs no CUDA headers.
 * tests/devices/check_declarations.cpp compares each line with NVIDIA's cuda.h. */

#ifndef OAR_CUDA_DECLARATIONS_H
#define OAR_CUDA_DECLARATIONS_H

#include <stdalign.h>
#include <stddef.h>
#include <stdint.h>

typedef int CUdevice;
typedef unsigned long long CUdeviceptr;

typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUmod_st *CUmodule;
typedef struct CUstream_st *CUstream;

typedef unsigned CUresult, CUdevice_attribute, CUfunction_attribute, CUpointer_attribute,
    CUstreamCaptureMode, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave,
    CUtensorMapL2promotion, CUtensorMapSwizzle;

typedef struct CUtensorMap {
  alignas(128) uint64_t opaque[16];
} CUtensorMap;

typedef struct CUDA_KERNEL_NODE_PARAMS {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ;
  unsigned blockDimX, blockDimY, blockDimZ;
  unsigned sharedMemBytes;
  void **kernelParams;
  void **extra;
  void *kern;
  CUcontext ctx;
} CUDA_KERNEL_NODE_PARAMS;

#define OAR_CUDA_LEGACY_STREAM ((CUstream)0x1)

#define OAR_CUDA_CONSTANTS(X)                                                                      \
  X(CUDA_SUCCESS, 0)                                                                               \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                   \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                                                                 \
  X(CUDA_ERROR_STUB_LIBRARY, 34)                                                                   \
  X(CUDA_ERROR_NO_DEVICE, 100)                                                                     \
  X(CUDA_ERROR_NOT_FOUND, 500)                                                                     \
  X(CUDA_ERROR_NOT_READY, 600)                                                                     \
  X(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 5)                                                         \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                  \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                              \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                              \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                     \
  X(CU_EVENT_DEFAULT, 0)                                                                           \
  X(CU_EVENT_DISABLE_TIMING, 2)                                                                    \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                            \
  X(CU_MEMORYTYPE_DEVICE, 2)                                                                       \
  X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                           \
  X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                        \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                             \
  X(CU_STREAM_NON_BLOCKING, 1)                                                                     \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                              \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                             \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                                             \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT64, 4)                                                             \
  X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                                                          \
  X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                                              \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                         \
  X(CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                                                 \
  X(CU_TENSOR_MAP_SWIZZLE_32B, 1)                                                                  \
  X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                                                  \
  X(CU_TENSOR_MAP_SWIZZLE_128B, 3)

#define OAR_CUDA_DEFINE_CONSTANT(name, value) name = value,
enum { OAR_CUDA_CONSTANTS(OAR_CUDA_DEFINE_CONSTANT) };

/* Each function's name, what its symbol adds to that, and its parameters. All return a CUresult. */
/* clang-format off */
#define OAR_CUDA_FUNCTIONS(X) \
  X(cuDriverGetVersion, "", (int *)) \
  X(cuInit, "", (unsigned)) \
  X(cuGetErrorName, "", (CUresult, const char **)) \
  X(cuGetErrorString, "", (CUresult, const char **)) \
  X(cuDeviceGetCount, "", (int *)) \
  X(cuDeviceGet, "", (CUdevice *, int)) \
  X(cuDeviceGetName, "", (char *, int, CUdevice)) \
  X(cuDeviceGetAttribute, "", (int *, CUdevice_attribute, CUdevice)) \
  X(cuDevicePrimaryCtxRetain, "", (CUcontext *, CUdevice)) \
  X(cuDevicePrimaryCtxRelease, "_v2", (CUdevice)) \
  X(cuCtxPushCurrent, "_v2", (CUcontext)) \
  X(cuCtxPopCurrent, "_v2", (CUcontext *)) \
  X(cuThreadExchangeStreamCaptureMode, "", (CUstreamCaptureMode *)) \
  X(cuModuleLoadData, "", (CUmodule *, const void *)) \
  X(cuModuleUnload, "", (CUmodule)) \
  X(cuModuleGetFunction, "", (CUfunction *, CUmodule, const char *)) \
  X(cuFuncSetAttribute, "", (CUfunction, CUfunction_attribute, int)) \
  X(cuMemAlloc, "_v2", (CUdeviceptr *, size_t)) \
  X(cuMemFree, "_v2", (CUdeviceptr)) \
  X(cuMemGetInfo, "_v2", (size_t *, size_t *)) \
  X(cuMemHostAlloc, "", (void **, size_t, unsigned)) \
  X(cuMemFreeHost, "", (void *)) \
  X(cuPointerGetAttributes, "", (unsigned, CUpointer_attribute *, void **, CUdeviceptr)) \
  X(cuMemcpyHtoDAsync, "_v2", (CUdeviceptr, const void *, size_t, CUstream)) \
  X(cuMemcpyDtoHAsync, "_v2", (void *, CUdeviceptr, size_t, CUstream)) \
  X(cuMemsetD8Async, "", (CUdeviceptr, unsigned char, size_t, CUstream)) \
  X(cuStreamCreate, "", (CUstream *, unsigned)) \
  X(cuStreamDestroy, "_v2", (CUstream)) \
  X(cuStreamQuery, "", (CUstream)) \
  X(cuStreamSynchronize, "", (CUstream)) \
  X(cuStreamWaitEvent, "", (CUstream, CUevent, unsigned)) \
  X(cuEventCreate, "", (CUevent *, unsigned)) \
  X(cuEventDestroy, "_v2", (CUevent)) \
  X(cuEventRecord, "", (CUevent, CUstream)) \
  X(cuEventSynchronize, "", (CUevent)) \
  X(cuEventElapsedTime, "_v2", (float *, CUevent, CUevent)) \
  X(cuLaunchKernel, "", (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                         unsigned, CUstream, void **, void **)) \
  X(cuGraphCreate, "", (CUgraph *, unsigned)) \
  X(cuGraphDestroy, "", (CUgraph)) \
  X(cuGraphAddKernelNode, "_v2", (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, \
                                  const CUDA_KERNEL_NODE_PARAMS *)) \
  X(cuGraphInstantiateWithFlags, "", (CUgraphExec *, CUgraph, unsigned long long)) \
  X(cuGraphExecDestroy, "", (CUgraphExec)) \
  X(cuGraphExecKernelNodeSetParams, "_v2", (CUgraphExec, CUgraphNode, \
                                            const CUDA_KERNEL_NODE_PARAMS *)) \
  X(cuGraphLaunch, "", (CUgraphExec, CUstream)) \
  X(cuTensorMapEncodeTiled, "", (CUtensorMap *, CUtensorMapDataType, uint32_t, void *, \
                                 const uint64_t *, const uint64_t *, const uint32_t *, \
                                 const uint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle, \
                                 CUtensorMapL2promotion, CUtensorMapFloatOOBfill))
/* clang-format on */

#endif
