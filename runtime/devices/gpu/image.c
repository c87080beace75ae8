#include "image.h"

#include <inttypes.h>
#include <string.h>

#include "failure.h"

enum {
  VERSION = 1,
  MODULE_ALIGNMENT = 64,
  MAX_THREADS = 1024,
  /* The most that any supported GPU gives one block. */
  MAX_SHARED_BYTES = 227 * 1024,
  MAX_BOX = 256,
};

static size_t read_between(oar_reader *reader, size_t least, size_t most, const char *problem) {
  size_t value = oar_read_index(reader, most + 1, problem);
  oar_require(reader, value >= least, problem);
  return value;
}

static bool is_power_of_two(size_t value) { return (value & (value - 1)) == 0; }

static void read_map(oar_reader *reader, const oar_gpu_kernel *kernel, oar_gpu_map_spec *map) {
  static const char ELEMENT[] = "a tensor map's elements are not of 1, 2, 4 or 8 bytes";
  static const char SWIZZLE[] = "a tensor map's swizzle is not of 0, 32, 64 or 128 bytes";
  map->buffer = oar_read_index(reader, kernel->buffer_count, "a tensor map names no buffer");
  map->element_bytes = read_between(reader, 1, 8, ELEMENT);
  oar_require(reader, is_power_of_two(map->element_bytes), ELEMENT);
  map->swizzle_bytes = read_between(reader, 0, 128, SWIZZLE);
  oar_require(reader, is_power_of_two(map->swizzle_bytes) && map->swizzle_bytes % 32 == 0, SWIZZLE);
  for (size_t axis = 0; axis < OAR_GPU_MAP_RANK; ++axis)
    map->box[axis] =
        read_between(reader, 1, MAX_BOX, "a side of a tensor map's box is not 1 to 256");
  size_t row_bytes = map->box[0] * map->element_bytes;
  oar_require(reader, row_bytes % 16 == 0,
              "a tensor map's box has rows of no multiple of 16 bytes");
  oar_require(reader, map->swizzle_bytes == 0 || row_bytes <= map->swizzle_bytes,
              "a tensor map's box has rows that are longer than its swizzle");
}

static void read_kernel(oar_reader *reader, oar_gpu_kernel *kernel) {
  static const char TOO_MANY[] = "a kernel has more parameters than a GPU takes";
  const char *symbol = oar_read_string(reader);
  char *kept = oar_reader_allocate(reader, strlen(symbol) + 1, 1);
  kernel->symbol = kept ? strcpy(kept, symbol) : "";
  kernel->threads = read_between(reader, 1, MAX_THREADS, "a block does not have 1 to 1024 threads");
  kernel->shared_bytes =
      read_between(reader, 0, MAX_SHARED_BYTES, "a block has more shared memory than any GPU");
  kernel->is_persistent = read_between(reader, 0, 1, "a flag is neither 0 nor 1");
  kernel->buffer_count = read_between(reader, 0, OAR_GPU_MAX_WORDS, TOO_MANY);
  kernel->scalar_count = read_between(reader, 0, OAR_GPU_MAX_WORDS, TOO_MANY);
  kernel->maps = oar_read_list(reader, sizeof *kernel->maps, &kernel->map_count);
  for (size_t i = 0; i < kernel->map_count; ++i)
    read_map(reader, kernel, &kernel->maps[i]);
  oar_require(reader, oar_gpu_word_count(kernel) <= OAR_GPU_MAX_WORDS, TOO_MANY);
}

/* The search starts at `likely`, since the compiler lists both in one order. */
static const oar_gpu_kernel *find_kernel(const oar_gpu_kernel *table, size_t count, size_t likely,
                                         const char *symbol) {
  for (size_t i = 0; i < count; ++i)
    if (strcmp(table[(likely + i) % count].symbol, symbol) == 0)
      return &table[(likely + i) % count];
  return NULL;
}

static void read_kernels(oar_reader *reader, const oar_device_code *code, oar_gpu_image *image) {
  size_t count;
  oar_gpu_kernel *table = oar_read_list(reader, sizeof *table, &count);
  for (size_t i = 0; i < count; ++i)
    read_kernel(reader, &table[i]);
  image->kernels = oar_reader_allocate(reader, code->symbol_count, sizeof *image->kernels);
  for (size_t i = 0; i < code->symbol_count && reader->status == OAR_OK; ++i) {
    const oar_gpu_kernel *found = find_kernel(table, count, i, code->symbols[i]);
    oar_require(reader, found, "the plan names a kernel that the GPU image lacks");
    if (found)
      image->kernels[i] = *found;
  }
}

static void read_module(oar_reader *reader, const oar_device_code *code, oar_gpu_image *image) {
  image->module_size = (size_t)oar_read_integer(reader);
  size_t padding = -(code->size - reader->left) % MODULE_ALIGNMENT;
  oar_require(reader, padding <= reader->left && image->module_size == reader->left - padding,
              "the GPU module has the wrong size");
  if (reader->status == OAR_OK)
    image->module = reader->next + padding;
}

oar_device_status oar_gpu_read_image(const oar_device_code *code, oar_gpu_image *image,
                                     oar_device_error *error) {
  /* A plan of nothing but copies needs no code. */
  if (code->symbol_count == 0)
    return OAR_DEVICE_OK;
  oar_error cause;
  oar_reader reader = {
      .next = code->data, .left = code->size, .allocations = &image->allocations, .error = &cause};
  int64_t magic = oar_read_integer(&reader);
  oar_require(&reader, memcmp(&magic, "OARGPU\0", sizeof magic) == 0, "the code is no GPU image");
  int64_t version = oar_read_integer(&reader);
  if (version > VERSION)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the GPU image has version %" PRId64
                           ", but this runtime knows only %d; upgrade Oarlock",
                           version, VERSION);
  oar_require(&reader, version == VERSION, "the GPU image has no version");
  read_kernels(&reader, code, image);
  read_module(&reader, code, image);
  if (reader.status == OAR_OK)
    return OAR_DEVICE_OK;
  return oar_device_fail(
      error, reader.status == OAR_OUT_OF_MEMORY ? OAR_DEVICE_OUT_OF_MEMORY : OAR_DEVICE_FAILED,
      "%s", cause.message);
}

void oar_gpu_free_image(oar_gpu_image *image) { oar_free_allocations(image->allocations); }
