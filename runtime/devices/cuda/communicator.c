#include "communicator.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/parameters.h"
#include "installation.h"
#include "list.h"
#include "nccl_declarations.h"

struct oar_device_communicator {
  oar_device *gpu;
  /* NULL once it has been aborted. */
  ncclComm_t handle;
};

#define DECLARE_FUNCTION(result, name, parameters) result(*name) parameters;
static struct {
  OAR_NCCL_FUNCTIONS(DECLARE_FUNCTION)
} nccl;
/* Empty if the library is ready. */
static oar_device_error obstacle;

typedef struct element {
  const char *dtype;
  ncclDataType_t type;
  size_t bytes;
  bool is_float;
} element;

static const element ELEMENTS[] = {
    {"float32", ncclFloat32, 4, true}, {"bfloat16", ncclBfloat16, 2, true},
    {"float16", ncclFloat16, 2, true}, {"float64", ncclFloat64, 8, true},
    {"int8", ncclInt8, 1, false},      {"uint8", ncclUint8, 1, false},
    {"int32", ncclInt32, 4, false},    {"uint32", ncclUint32, 4, false},
    {"int64", ncclInt64, 8, false},    {"uint64", ncclUint64, 8, false},
};

static void load_library(void) {
  const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
  void *library = dlopen("libnccl.so.2", flags);
  if (!library) {
    oar_device_fail(&obstacle, OAR_DEVICE_UNSUPPORTED,
                    "a model on several GPUs needs NCCL (%.250s); pip install nvidia-nccl-cu13",
                    dlerror());
    library = oar_open_installed("lib/python3*/site-packages/nvidia/nccl/lib/libnccl.so.2", flags);
  }
  if (!library)
    return;
  obstacle.message[0] = '\0';
#define LINK(result, name, parameters)                                                             \
  nccl.name = (result(*) parameters)dlsym(library, #name);                                         \
  if (!nccl.name)                                                                                  \
    oar_device_fail(&obstacle, OAR_DEVICE_UNSUPPORTED, "libnccl.so.2 lacks %s; upgrade it", #name);
  OAR_NCCL_FUNCTIONS(LINK)
#undef LINK
}

oar_device_status oar_nccl_prepare(oar_device *gpu, oar_device_error *error) {
  (void)gpu;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_library);
  *error = obstacle;
  return obstacle.message[0] ? OAR_DEVICE_UNSUPPORTED : OAR_DEVICE_OK;
}

static oar_device_status outcome(ncclResult_t result, const char *function,
                                 oar_device_error *error) {
  if (result == ncclSuccess)
    return OAR_DEVICE_OK;
  return oar_device_fail(error, OAR_DEVICE_FAILED, "%s failed: %s. %s", function,
                         nccl.ncclGetErrorString(result), nccl.ncclGetLastError(NULL));
}

#define CALL(error, function, ...) outcome(nccl.function(__VA_ARGS__), #function, error)

oar_device_status oar_nccl_get_unique_id(oar_device *gpu, oar_device_unique_id *id,
                                         oar_device_error *error) {
  _Static_assert(sizeof *id == sizeof(ncclUniqueId), "the ABI's id is NCCL's");
  OAR_CUDA_RETURN_FROM_VISIT(gpu, CALL(error, ncclGetUniqueId, (ncclUniqueId *)id), error);
}

static oar_device_status initialize(oar_device_communicator *communicator,
                                    const oar_device_unique_id *id, int32_t size, int32_t position,
                                    oar_device_error *error) {
  ncclUniqueId name;
  memcpy(&name, id, sizeof name);
  OAR_CUDA_RETURN_FROM_VISIT(
      communicator->gpu, CALL(error, ncclCommInitRank, &communicator->handle, size, name, position),
      error);
}

oar_device_status oar_nccl_create(oar_device *gpu, const oar_device_unique_id *id, int32_t size,
                                  int32_t position, oar_device_communicator **communicator,
                                  oar_device_error *error) {
  *communicator = malloc(sizeof **communicator);
  if (!*communicator)
    return oar_device_fail_to_allocate(error, sizeof **communicator);
  **communicator = (oar_device_communicator){.gpu = gpu};
  oar_device_status status = initialize(*communicator, id, size, position, error);
  if (status != OAR_DEVICE_OK)
    free(*communicator);
  return status;
}

oar_device_status oar_nccl_check(oar_device_communicator *communicator, oar_device_error *error) {
  ncclResult_t state;
  OAR_DEVICE_TRY(CALL(error, ncclCommGetAsyncError, communicator->handle, &state));
  return state == ncclInProgress ? OAR_DEVICE_OK : outcome(state, "NCCL", error);
}

static void end(oar_device_communicator *communicator, ncclResult_t (*function)(ncclComm_t)) {
  oar_cuda_visit visit;
  if (!communicator->handle ||
      oar_cuda_enter(communicator->gpu, &visit, &(oar_device_error){0}) != OAR_DEVICE_OK)
    return;
  function(communicator->handle);
  communicator->handle = NULL;
  oar_cuda_leave(communicator->gpu, &visit, OAR_DEVICE_OK);
}

void oar_nccl_abort(oar_device_communicator *communicator) {
  end(communicator, nccl.ncclCommAbort);
}

void oar_nccl_destroy(oar_device_communicator *communicator) {
  end(communicator, nccl.ncclCommDestroy);
  free(communicator);
}

static const element *find_element(const char *dtype) {
  for (size_t i = 0; i < OAR_COUNT(ELEMENTS); ++i)
    if (strcmp(dtype, ELEMENTS[i].dtype) == 0)
      return &ELEMENTS[i];
  return NULL;
}

static ncclRedOp_t operator_named(const char *combiner) {
  return strcmp(combiner, "sum") == 0    ? ncclSum
         : strcmp(combiner, "prod") == 0 ? ncclProd
         : strcmp(combiner, "max") == 0  ? ncclMax
                                         : ncclMin;
}

/* NCCL does not promise that a maximum or a minimum keeps a NaN. */
bool oar_nccl_can_reduce(const char *dtype, const char *combiner) {
  const element *found = find_element(dtype);
  ncclRedOp_t operation = operator_named(combiner);
  return found && (!found->is_float || operation == ncclSum || operation == ncclProd);
}

static void *address(const oar_device_buffer *buffer) { return (void *)oar_gpu_address(buffer); }

static oar_device_status send_and_receive(const oar_device_collective *collective, CUstream stream,
                                          oar_device_error *error) {
  ncclComm_t handle = collective->communicator->handle;
  OAR_DEVICE_TRY(CALL(error, ncclGroupStart, ));
  oar_device_status status = OAR_DEVICE_OK;
  for (size_t i = 0; i < collective->transfer_count && status == OAR_DEVICE_OK; ++i) {
    const oar_device_transfer *transfer = &collective->transfers[i];
    void *data = address(&transfer->buffer);
    size_t size = transfer->buffer.size;
    status = transfer->is_send
                 ? CALL(error, ncclSend, data, size, ncclUint8, transfer->peer, handle, stream)
                 : CALL(error, ncclRecv, data, size, ncclUint8, transfer->peer, handle, stream);
  }
  ncclResult_t ended = nccl.ncclGroupEnd();
  return status != OAR_DEVICE_OK ? status : outcome(ended, "ncclGroupEnd", error);
}

oar_device_status oar_nccl_enqueue(const oar_device_collective *collective, CUstream stream,
                                   oar_device_error *error) {
  if (collective->kind == OAR_DEVICE_SEND_RECEIVE)
    return send_and_receive(collective, stream, error);
  ncclComm_t handle = collective->communicator->handle;
  void *from = address(&collective->source), *to = address(&collective->destination);
  if (collective->kind == OAR_DEVICE_ALL_GATHER)
    return CALL(error, ncclAllGather, from, to, collective->source.size, ncclUint8, handle, stream);
  const element *found = find_element(collective->dtype);
  size_t count = collective->destination.size / found->bytes;
  ncclRedOp_t operation = operator_named(collective->combiner);
  return collective->kind == OAR_DEVICE_ALL_REDUCE
             ? CALL(error, ncclAllReduce, from, to, count, found->type, operation, handle, stream)
             : CALL(error, ncclReduceScatter, from, to, count, found->type, operation, handle,
                    stream);
}
