/* No damage to a GPU image makes its reader, or the builder of parameters, stray. */

#include "gpu/parameters.h"

#include "check.h"
#include "plan.h"

static void launch_each_kernel(const oar_gpu_image *image, size_t count) {
  for (const oar_gpu_kernel *kernel = image->kernels; kernel < image->kernels + count; ++kernel) {
    size_t word_count = oar_gpu_word_count(kernel);
    size_t scalar_count = kernel->scalar_count + 8 * kernel->map_count;
    CHECK(word_count <= OAR_GPU_MAX_WORDS && strlen(kernel->symbol) > 0);
    oar_device_buffer *buffers = calloc(kernel->buffer_count, sizeof *buffers);
    int64_t *scalars = calloc(scalar_count, sizeof *scalars);
    uint64_t *words = malloc(word_count * sizeof *words);
    size_t parameter_count = word_count - kernel->map_count * (OAR_GPU_MAP_WORDS - 1);
    void **parameters = malloc(parameter_count * sizeof *parameters);
    oar_device_launch launch = {.buffers = buffers,
                                .buffer_count = kernel->buffer_count,
                                .scalars = scalars,
                                .scalar_count = scalar_count};
    CHECK(oar_gpu_fill_parameters(kernel, &launch, (oar_gpu_workspace){0}, words,
                                  &(oar_device_error){0}) == OAR_DEVICE_OK);
    oar_gpu_point_to_parameters(kernel, words, parameters);
    free(buffers), free(scalars), free(words), free(parameters);
  }
}

/* Reads a copy of exactly `size` bytes, so that ASan sees any read past them. */
static bool is_accepted(const oar_plan *plan, const unsigned char *data, size_t size) {
  unsigned char *copy = memcpy(malloc(size), data, size);
  oar_device_code code = {
      .data = copy, .size = size, .symbols = plan->kernels, .symbol_count = plan->kernel_count};
  oar_gpu_image image = {0};
  oar_device_error cause = {""};
  bool accepted = oar_gpu_read_image(&code, &image, &cause) == OAR_DEVICE_OK;
  CHECK(accepted ? (const unsigned char *)image.module + image.module_size == copy + size
                 : strlen(cause.message) > 0);
  free(copy);
  if (accepted)
    launch_each_kernel(&image, plan->kernel_count);
  oar_gpu_free_image(&image);
  return accepted;
}

int main(void) {
  oar_plan plan = {0};
  CHECK_OK(oar_plan_open("affine_simt.oar", &plan, &error));
  size_t size = plan.artifact.code.size;
  unsigned char *data = memcpy(malloc(size), plan.artifact.code.data, size);
  CHECK(is_accepted(&plan, data, size));
  for (size_t cut = 0; cut < size; ++cut)
    CHECK(!is_accepted(&plan, data, cut));

  size_t table_size = (size_t)((unsigned char *)memmem(data, size, "\177ELF", 4) - data);
  size_t accepted = 0;
  for (size_t bit = 0; bit < 8 * table_size; ++bit) {
    data[bit / 8] ^= (unsigned char)(1 << bit % 8);
    accepted += is_accepted(&plan, data, size);
    data[bit / 8] ^= (unsigned char)(1 << bit % 8);
  }
  CHECK(accepted > 0 && accepted < 4 * table_size);

  static const int64_t EXTREMES[] = {-1, 0, 4078, INT32_MAX, INT64_MAX, INT64_MIN};
  for (size_t at = 0; at < table_size; at += 8)
    for (size_t i = 0; i < OAR_COUNT(EXTREMES); ++i) {
      memcpy(data + at, &EXTREMES[i], 8);
      is_accepted(&plan, data, size);
      memcpy(data + at, (const char *)plan.artifact.code.data + at, 8);
    }
  free(data);
  oar_plan_close(&plan);
}
