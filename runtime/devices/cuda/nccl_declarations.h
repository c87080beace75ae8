/* The part of NCCL 2 that the device uses, so that building needs no NCCL.
 * tests/ranks/check_nccl_declarations.cpp compares each line with NVIDIA's nccl.h. */

#ifndef OAR_CUDA_NCCL_DECLARATIONS_H
#define OAR_CUDA_NCCL_DECLARATIONS_H

#include <stddef.h>

typedef struct ncclComm *ncclComm_t;
typedef unsigned ncclResult_t, ncclDataType_t, ncclRedOp_t;

typedef struct ncclUniqueId {
  char internal[128];
} ncclUniqueId;

#define OAR_NCCL_CONSTANTS(X)                                                                      \
  X(ncclSuccess, 0)                                                                                \
  X(ncclInProgress, 7)                                                                             \
  X(ncclSum, 0)                                                                                    \
  X(ncclProd, 1)                                                                                   \
  X(ncclMax, 2)                                                                                    \
  X(ncclMin, 3)                                                                                    \
  X(ncclInt8, 0)                                                                                   \
  X(ncclUint8, 1)                                                                                  \
  X(ncclInt32, 2)                                                                                  \
  X(ncclUint32, 3)                                                                                 \
  X(ncclInt64, 4)                                                                                  \
  X(ncclUint64, 5)                                                                                 \
  X(ncclFloat16, 6)                                                                                \
  X(ncclFloat32, 7)                                                                                \
  X(ncclFloat64, 8)                                                                                \
  X(ncclBfloat16, 9)

#define OAR_NCCL_DEFINE_CONSTANT(name, value) name = value,
enum { OAR_NCCL_CONSTANTS(OAR_NCCL_DEFINE_CONSTANT) };

/* Each function's result, name and parameters. CUDA's runtime and driver have one type of stream.
 */
/* clang-format off */
#define OAR_NCCL_FUNCTIONS(X) \
  X(const char *, ncclGetErrorString, (ncclResult_t)) \
  X(const char *, ncclGetLastError, (ncclComm_t)) \
  X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *)) \
  X(ncclResult_t, ncclCommInitRank, (ncclComm_t *, int, ncclUniqueId, int)) \
  X(ncclResult_t, ncclCommDestroy, (ncclComm_t)) \
  X(ncclResult_t, ncclCommAbort, (ncclComm_t)) \
  X(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t, ncclResult_t *)) \
  X(ncclResult_t, ncclAllReduce, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, \
                                  ncclComm_t, CUstream)) \
  X(ncclResult_t, ncclReduceScatter, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, \
                                      ncclComm_t, CUstream)) \
  X(ncclResult_t, ncclAllGather, (const void *, void *, size_t, ncclDataType_t, ncclComm_t, \
                                  CUstream)) \
  X(ncclResult_t, ncclSend, (const void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream)) \
  X(ncclResult_t, ncclRecv, (void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream)) \
  X(ncclResult_t, ncclGroupStart, (void)) \
  X(ncclResult_t, ncclGroupEnd, (void))
/* clang-format on */

#endif
