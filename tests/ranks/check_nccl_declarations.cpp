// Compiles only if the runtime's declarations of NCCL agree with NVIDIA's nccl.h.

#include <cuda.h>
#include <nccl.h>

#include <cstddef>
#include <type_traits>

namespace own {
#include "cuda/nccl_declarations.h"
}

#define CHECK_FUNCTION(result, name, parameters)                                                   \
  static_assert(std::is_same_v<decltype(name), result parameters>, #name);
OAR_NCCL_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_CONSTANT(name, value) static_assert(::name == value, #name);
OAR_NCCL_CONSTANTS(CHECK_CONSTANT)

#define CHECK_TYPE(type)                                                                           \
  static_assert(sizeof(own::type) == sizeof(::type) && alignof(own::type) == alignof(::type),      \
                #type);
CHECK_TYPE(ncclComm_t)
CHECK_TYPE(ncclResult_t)
CHECK_TYPE(ncclDataType_t)
CHECK_TYPE(ncclRedOp_t)
CHECK_TYPE(ncclUniqueId)
