/* Reads the code of a backend that reuses Oarlock's GPU lowering, for its device library.
 *
 * That code is an image: a table of kernels, and then the backend's own module. "GPU code" in
 * docs/artifact-format.md gives the table and the kernels' parameters. All here is inline, so a
 * library that includes it links nothing of Oarlock. Names that end in `_` are not for its use. */

#ifndef OARLOCK_GPU_H
#define OARLOCK_GPU_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "oarlock_device.h"

/* The newest version of the image that this header reads. */
#define OAR_GPU_IMAGE_VERSION 1

enum {
  OAR_GPU_MAP_RANK = 4,
  OAR_GPU_MAP_WORDS = 16,
  /* A GPU takes 32,764 bytes of parameters, of which aligning the tensor maps may waste some. */
  OAR_GPU_MAX_WORDS = 4080,
};

/* What is fixed of a tensor map. Only the kernels for sm_90 have any. */
typedef struct oar_gpu_map_spec {
  size_t buffer;
  size_t element_bytes;
  size_t swizzle_bytes;
  size_t box[OAR_GPU_MAP_RANK];
} oar_gpu_map_spec;

typedef struct oar_gpu_kernel {
  const char *symbol;
  size_t threads;
  /* The device checks that it has so much. */
  size_t shared_bytes;
  bool is_persistent;
  size_t buffer_count;
  size_t scalar_count;
  oar_gpu_map_spec *maps;
  size_t map_count;
} oar_gpu_kernel;

typedef struct oar_gpu_image {
  /* One for each of the code's symbols, in their order. */
  oar_gpu_kernel *kernels;
  /* Points into the code, and is borrowed as that is. */
  const void *module;
  size_t module_size;
  void **allocations_;
} oar_gpu_image;

/* The size of a kernel's parameters, in 64-bit words. At most OAR_GPU_MAX_WORDS. */
static inline size_t oar_gpu_word_count(const oar_gpu_kernel *kernel) {
  return kernel->map_count * OAR_GPU_MAP_WORDS + kernel->buffer_count + 2 + kernel->scalar_count;
}

/* The first failure sticks, and every later read gives zero. */
typedef struct oar_gpu_reader_ {
  const char *next;
  size_t left;
  oar_gpu_image *image;
  oar_device_status status;
  oar_device_error *error;
} oar_gpu_reader_;

static inline bool oar_gpu_require_(oar_gpu_reader_ *reader, bool holds, const char *problem) {
  if (!holds && reader->status == OAR_DEVICE_OK) {
    reader->status = OAR_DEVICE_FAILED;
    snprintf(reader->error->message, sizeof *reader->error, "the artifact is damaged: %s", problem);
  }
  return reader->status == OAR_DEVICE_OK;
}

/* Zeroed memory, after a link to the image's earlier allocations. The code's size bounds it. */
static inline void *oar_gpu_allocate_(oar_gpu_reader_ *reader, size_t size) {
  if (reader->status != OAR_DEVICE_OK)
    return NULL;
  void **link = (void **)calloc(1, sizeof *link + size);
  if (!link) {
    reader->status = OAR_DEVICE_OUT_OF_MEMORY;
    snprintf(reader->error->message, sizeof *reader->error, "out of memory");
    return NULL;
  }
  *link = reader->image->allocations_;
  reader->image->allocations_ = link;
  return link + 1;
}

static inline const char *oar_gpu_take_(oar_gpu_reader_ *reader, size_t size) {
  if (!oar_gpu_require_(reader, size <= reader->left, "a record is cut short"))
    return NULL;
  reader->left -= size;
  return (reader->next += size) - size;
}

static inline size_t oar_gpu_read_(oar_gpu_reader_ *reader, size_t least, size_t most,
                                   const char *problem) {
  uint64_t value = 0;
  const char *word = oar_gpu_take_(reader, sizeof value);
  if (word)
    memcpy(&value, word, sizeof value);
  return oar_gpu_require_(reader, least <= value && value <= most, problem) ? value : 0;
}

/* Reads a list's length, and returns room for its items, each of which takes a word or more. */
static inline void *oar_gpu_read_list_(oar_gpu_reader_ *reader, size_t item_size, size_t *count) {
  size_t length = oar_gpu_read_(reader, 0, reader->left / 8, "a list is too long");
  void *items = oar_gpu_allocate_(reader, length * item_size);
  *count = items ? length : 0;
  return items;
}

static inline const char *oar_gpu_read_string_(oar_gpu_reader_ *reader) {
  size_t length = oar_gpu_read_(reader, 0, reader->left, "a string is too long");
  const char *text = oar_gpu_take_(reader, (length / 8 + 1) * 8);
  oar_gpu_require_(reader, text && memchr(text, 0, length + 1) == text + length,
                   "a string has the wrong length");
  void *kept = oar_gpu_allocate_(reader, length + 1);
  return kept && text ? (const char *)memcpy(kept, text, length) : "";
}

static inline void oar_gpu_read_map_(oar_gpu_reader_ *reader, size_t buffer_count,
                                     oar_gpu_map_spec *map) {
  static const char BUFFER[] = "a tensor map names no buffer";
  static const char ELEMENT[] = "a tensor map's elements are not of 1, 2, 4 or 8 bytes";
  static const char SWIZZLE[] = "a tensor map's swizzle is not of 0, 32, 64 or 128 bytes";
  map->buffer = oar_gpu_read_(reader, 0, SIZE_MAX, BUFFER);
  oar_gpu_require_(reader, map->buffer < buffer_count, BUFFER);
  size_t element = map->element_bytes = oar_gpu_read_(reader, 1, 8, ELEMENT);
  oar_gpu_require_(reader, (element & (element - 1)) == 0, ELEMENT);
  size_t swizzle = map->swizzle_bytes = oar_gpu_read_(reader, 0, 128, SWIZZLE);
  oar_gpu_require_(reader, (swizzle & (swizzle - 1)) == 0 && swizzle % 32 == 0, SWIZZLE);
  for (size_t axis = 0; axis < OAR_GPU_MAP_RANK; ++axis)
    map->box[axis] = oar_gpu_read_(reader, 1, 256, "a side of a tensor map's box is not 1 to 256");
  oar_gpu_require_(reader, map->box[0] * element % 16 == 0,
                   "a tensor map's box has rows of no multiple of 16 bytes");
  oar_gpu_require_(reader, swizzle == 0 || map->box[0] * element <= swizzle,
                   "a tensor map's box has rows that are longer than its swizzle");
}

static inline void oar_gpu_read_kernel_(oar_gpu_reader_ *reader, oar_gpu_kernel *kernel) {
  static const char TOO_MANY[] = "a kernel has more parameters than a GPU takes";
  kernel->symbol = oar_gpu_read_string_(reader);
  kernel->threads = oar_gpu_read_(reader, 1, 1024, "a block does not have 1 to 1024 threads");
  kernel->shared_bytes =
      oar_gpu_read_(reader, 0, 227 << 10, "a block has more shared memory than any GPU");
  kernel->is_persistent = oar_gpu_read_(reader, 0, 1, "a flag is neither 0 nor 1");
  kernel->buffer_count = oar_gpu_read_(reader, 0, OAR_GPU_MAX_WORDS, TOO_MANY);
  kernel->scalar_count = oar_gpu_read_(reader, 0, OAR_GPU_MAX_WORDS, TOO_MANY);
  kernel->maps =
      (oar_gpu_map_spec *)oar_gpu_read_list_(reader, sizeof *kernel->maps, &kernel->map_count);
  for (size_t i = 0; i < kernel->map_count; ++i)
    oar_gpu_read_map_(reader, kernel->buffer_count, &kernel->maps[i]);
  oar_gpu_require_(reader, oar_gpu_word_count(kernel) <= OAR_GPU_MAX_WORDS, TOO_MANY);
}

static inline void oar_gpu_read_kernels_(oar_gpu_reader_ *reader, const oar_device_code *code) {
  size_t count;
  oar_gpu_kernel *table = (oar_gpu_kernel *)oar_gpu_read_list_(reader, sizeof *table, &count);
  for (size_t i = 0; i < count; ++i)
    oar_gpu_read_kernel_(reader, &table[i]);
  reader->image->kernels =
      (oar_gpu_kernel *)oar_gpu_allocate_(reader, code->symbol_count * sizeof *table);
  for (size_t i = 0; i < code->symbol_count && reader->status == OAR_DEVICE_OK; ++i) {
    /* The search starts at `i`, since the compiler lists both in one order. */
    size_t tried = 0;
    while (tried < count && strcmp(table[(i + tried) % count].symbol, code->symbols[i]) != 0)
      ++tried;
    if (oar_gpu_require_(reader, tried < count, "the plan names a kernel that the GPU image lacks"))
      reader->image->kernels[i] = table[(i + tried) % count];
  }
}

/* `image` starts zeroed, and must be freed whatever the status. It stays empty if the code has no
 * symbols, as for a plan of nothing but copies. */
static inline oar_device_status oar_gpu_read_image(const oar_device_code *code,
                                                   oar_gpu_image *image, oar_device_error *error) {
  static const char WRONG_SIZE[] = "the GPU module has the wrong size";
  if (code->symbol_count == 0)
    return OAR_DEVICE_OK;
  oar_gpu_reader_ reader = {(const char *)code->data, code->size, image, OAR_DEVICE_OK, error};
  const char *magic = oar_gpu_take_(&reader, 8);
  oar_gpu_require_(&reader, magic && memcmp(magic, "OARGPU\0", 8) == 0, "the code is no GPU image");
  size_t version = oar_gpu_read_(&reader, 1, INT64_MAX, "the GPU image has no version");
  if (version > OAR_GPU_IMAGE_VERSION) {
    snprintf(error->message, sizeof *error,
             "the GPU image has version %zu, but this device knows only %d; upgrade Oarlock, or "
             "the package of the backend",
             version, OAR_GPU_IMAGE_VERSION);
    return OAR_DEVICE_UNSUPPORTED;
  }
  oar_gpu_read_kernels_(&reader, code);
  image->module_size = oar_gpu_read_(&reader, 0, reader.left, WRONG_SIZE);
  size_t padding = (reader.left - code->size) % 64;
  if (oar_gpu_require_(&reader, padding + image->module_size == reader.left, WRONG_SIZE))
    image->module = reader.next + padding;
  return reader.status;
}

static inline void oar_gpu_free_image(oar_gpu_image *image) {
  for (void **link; (link = image->allocations_); free(link))
    image->allocations_ = (void **)*link;
}

/* Checks that a launch has its kernel's numbers of buffers and scalars. */
static inline oar_device_status oar_gpu_check_launch(const oar_gpu_kernel *kernel,
                                                     const oar_device_launch *launch,
                                                     oar_device_error *error) {
  size_t scalar_count = kernel->scalar_count + kernel->map_count * 2 * OAR_GPU_MAP_RANK;
  if (launch->buffer_count == kernel->buffer_count && launch->scalar_count == scalar_count)
    return OAR_DEVICE_OK;
  snprintf(error->message, sizeof *error,
           "the kernel '%.200s' takes %zu buffers and %zu scalars, but its launch has %zu and %zu",
           kernel->symbol, kernel->buffer_count, scalar_count, launch->buffer_count,
           launch->scalar_count);
  return OAR_DEVICE_FAILED;
}

/* How many blocks to launch. Kernels stride over their work, so `largest_grid` may be any limit. */
static inline int64_t oar_gpu_grid(const oar_gpu_kernel *kernel, int64_t work,
                                   int64_t multiprocessors, int64_t largest_grid) {
  int64_t limit = kernel->is_persistent ? multiprocessors : largest_grid;
  return work < limit ? work : limit;
}

#endif
