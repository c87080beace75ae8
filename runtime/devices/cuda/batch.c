#include "batch.h"

#include "list.h"

oar_device_status oar_cuda_append(oar_cuda_batch *batch, const oar_gpu_kernel *kernel,
                                  CUfunction function, int64_t grid, uint64_t **words,
                                  oar_device_error *error) {
  size_t word_count = batch->word_count + oar_gpu_word_count(kernel);
  OAR_DEVICE_TRY(oar_device_reserve(&batch->launches, &batch->capacity, batch->count + 1,
                                    sizeof *batch->launches, error));
  OAR_DEVICE_TRY(oar_device_reserve(&batch->words, &batch->word_capacity, word_count,
                                    sizeof *batch->words, error));
  batch->launches[batch->count++] =
      (oar_cuda_launch){kernel, function, (unsigned)grid, batch->word_count};
  *words = batch->words + batch->word_count;
  batch->word_count = word_count;
  return OAR_DEVICE_OK;
}

void oar_cuda_truncate(oar_cuda_batch *batch, size_t count) {
  if (count < batch->count) {
    batch->word_count = batch->launches[count].first_word;
    batch->count = count;
  }
}

void oar_cuda_free_batch(oar_cuda_batch *batch) {
  free(batch->launches);
  free(batch->words);
}

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
  return hash ^ hash >> 32;
}

uint64_t oar_cuda_hash_shape(const oar_cuda_batch *batch) {
  uint64_t hash = 0;
  for (size_t i = 0; i < batch->count; ++i) {
    const oar_cuda_launch *launch = &batch->launches[i];
    hash = mix(mix(hash, (uintptr_t)launch->function), launch->grid);
    size_t end = launch->first_word + oar_gpu_word_count(launch->kernel);
    for (size_t word = end - launch->kernel->scalar_count; word < end; ++word)
      hash = mix(hash, batch->words[word]);
  }
  return hash;
}

static oar_device_status encode_map(const oar_device *gpu, const oar_gpu_map *map,
                                    CUtensorMap *encoded, oar_device_error *error) {
  static const CUtensorMapDataType TYPES[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                              [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                              [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                              [8] = CU_TENSOR_MAP_DATA_TYPE_UINT64};
  static const CUtensorMapSwizzle SWIZZLES[] = {[0] = CU_TENSOR_MAP_SWIZZLE_NONE,
                                                [1] = CU_TENSOR_MAP_SWIZZLE_32B,
                                                [2] = CU_TENSOR_MAP_SWIZZLE_64B,
                                                [4] = CU_TENSOR_MAP_SWIZZLE_128B};
  uint32_t box[OAR_GPU_MAP_RANK], steps[OAR_GPU_MAP_RANK];
  for (size_t axis = 0; axis < OAR_GPU_MAP_RANK; ++axis) {
    box[axis] = (uint32_t)map->box[axis];
    steps[axis] = 1;
  }
  return OAR_CUDA_CALL(gpu, error, cuTensorMapEncodeTiled, encoded, TYPES[map->element_bytes],
                       OAR_GPU_MAP_RANK, (void *)map->address, map->extents, map->strides, box,
                       steps, CU_TENSOR_MAP_INTERLEAVE_NONE, SWIZZLES[map->swizzle_bytes / 32],
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

oar_device_status oar_cuda_describe(const oar_device *gpu, const oar_cuda_batch *batch,
                                    size_t index, oar_cuda_node *node, oar_device_error *error) {
  const oar_cuda_launch *launch = &batch->launches[index];
  const oar_gpu_kernel *kernel = launch->kernel;
  oar_gpu_point_to_parameters(kernel, batch->words + launch->first_word, node->parameters);
  for (size_t i = 0; i < kernel->map_count; ++i) {
    void **parameter = &node->parameters[kernel->buffer_count + 2 + i];
    oar_gpu_map map;
    memcpy(&map, *parameter, sizeof map);
    OAR_DEVICE_TRY(encode_map(gpu, &map, &node->maps[i], error));
    *parameter = &node->maps[i];
  }
  node->description = (CUDA_KERNEL_NODE_PARAMS){.func = launch->function,
                                                .gridDimX = launch->grid,
                                                .gridDimY = 1,
                                                .gridDimZ = 1,
                                                .blockDimX = (unsigned)kernel->threads,
                                                .blockDimY = 1,
                                                .blockDimZ = 1,
                                                .sharedMemBytes = (unsigned)kernel->shared_bytes,
                                                .kernelParams = node->parameters};
  return OAR_DEVICE_OK;
}
