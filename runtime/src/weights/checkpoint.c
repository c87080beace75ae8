#include "weights/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "error.h"
#include "reader.h"
#include "weights/json.h"

static const char BYTE_ORDER_MARK[] = "\xEF\xBB\xBF";

/* The safetensors format's own limit. */
enum { MAX_JSON_BYTES = 100 * 1000 * 1000 };

static const char SINGLE_FILE[] = "model.safetensors";
static const char INDEX_FILE[] = "model.safetensors.index.json";
static const char SUFFIX[] = ".safetensors";

static const char *const DTYPE_NAMES[] = {
    [OAR_BOOL] = "BOOL",
    [OAR_UINT8] = "U8",
    [OAR_INT8] = "I8",
    [OAR_UINT16] = "U16",
    [OAR_INT16] = "I16",
    [OAR_UINT32] = "U32",
    [OAR_INT32] = "I32",
    [OAR_UINT64] = "U64",
    [OAR_INT64] = "I64",
    [OAR_FLOAT16] = "F16",
    [OAR_FLOAT32] = "F32",
    [OAR_BFLOAT16] = "BF16",
    [OAR_FLOAT64] = "F64",
    [OAR_FLOAT8_E4M3FN] = "F8_E4M3",
    [OAR_FLOAT8_E5M2] = "F8_E5M2",
    [OAR_FLOAT8_E8M0FNU] = "F8_E8M0",
};

/* Files are read and not mapped: they then add nothing to the process's memory, their tensors may
 * lie at any offset, and one that shrinks meanwhile gives an error and not a signal. */
struct oar_checkpoint_file {
  oar_checkpoint_file *next;
  int descriptor;
  size_t size;
  /* The JSON, which the tensors' names point into. */
  char *text;
  char name[];
};

static oar_status read_exactly(int descriptor, const char *what, size_t offset, size_t size,
                               void *destination, oar_error *error) {
  for (size_t done = 0; done < size;) {
    ssize_t count =
        pread(descriptor, (char *)destination + done, size - done, (off_t)(offset + done));
    if (count > 0)
      done += (size_t)count;
    else if (count == 0 || errno != EINTR)
      return oar_fail(error, OAR_IO_ERROR, "cannot read %.300s: %s", what,
                      count == 0 ? "the file ends early" : strerror(errno));
  }
  return OAR_OK;
}

oar_status oar_read_stored(const oar_stored_tensor *tensor, size_t start, size_t size,
                           void *destination, oar_error *error) {
  return read_exactly(tensor->descriptor, tensor->name, tensor->offset + start, size, destination,
                      error);
}

/* The file becomes the first of the checkpoint's. */
static oar_status open_file(oar_checkpoint *checkpoint, int folder, const char *name,
                            oar_error *error) {
  oar_checkpoint_file *file = calloc(1, sizeof *file + strlen(name) + 1);
  if (!file)
    return oar_fail_to_allocate(error);
  file->next = checkpoint->files;
  checkpoint->files = file;
  strcpy(file->name, name);
  /* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
  file->descriptor = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat facts;
  if (file->descriptor < 0 || fstat(file->descriptor, &facts) != 0)
    return oar_fail(error, OAR_IO_ERROR, "cannot read %.300s: %s", name, strerror(errno));
  if (!S_ISREG(facts.st_mode))
    return oar_fail(error, OAR_IO_ERROR, "cannot read %.300s: it is not a regular file", name);
  file->size = (size_t)facts.st_size;
  return OAR_OK;
}

static oar_status read_json(oar_checkpoint_file *file, size_t offset, size_t size, oar_json *json,
                            oar_error *error) {
  file->text = calloc(size + 1, 1);
  if (!file->text)
    return oar_fail_to_allocate(error);
  *json = (oar_json){file->text, file->text + size, false};
  return read_exactly(file->descriptor, file->name, offset, size, file->text, error);
}

static oar_status fail_invalid(const oar_checkpoint_file *file, const char *tensor,
                               const char *problem, oar_error *error) {
  return oar_fail(error, OAR_INVALID_ARGUMENT, "%.300s is not a valid safetensors file: %.150s%s%s",
                  file->name, tensor, *tensor ? " " : "", problem);
}

/* The length of the array, or -1 if it is over `most`. */
static int32_t read_counts(oar_json *json, int64_t *counts, int32_t most) {
  int32_t length = 0;
  for (bool first = true; oar_json_item(json, first); first = false) {
    if (length == most)
      return -1;
    counts[length++] = oar_json_count(json);
  }
  return length;
}

/* Returns what is wrong with the entry, if anything. */
static const char *read_entry(oar_json *json, size_t data_start, size_t file_size,
                              oar_stored_tensor *tensor) {
  oar_tensor sized = {.rank = -1};
  int64_t range[2] = {-1, -1};
  const char *key;
  for (bool first = true; (key = oar_json_member(json, first)); first = false)
    if (strcmp(key, "dtype") == 0) {
      tensor->dtype_name = oar_json_string(json);
    } else if (strcmp(key, "shape") == 0) {
      if ((sized.rank = read_counts(json, sized.shape, OAR_MAX_RANK)) < 0)
        return "has too many axes";
    } else if (strcmp(key, "data_offsets") == 0) {
      json->failed |= read_counts(json, range, 2) != 2;
    } else {
      oar_json_skip(json);
    }
  if (json->failed || !tensor->dtype_name || sized.rank < 0 || range[0] < 0 || range[1] < range[0])
    return "lacks a valid dtype, shape or data_offsets";
  if ((size_t)range[1] > file_size - data_start)
    return "ends after the file does, which may be truncated";

  for (size_t dtype = OAR_BOOL; dtype < OAR_COUNT(DTYPE_NAMES); ++dtype)
    if (strcmp(tensor->dtype_name, DTYPE_NAMES[dtype]) == 0)
      tensor->dtype = sized.dtype = (oar_dtype)dtype;
  /* A program holds complex weights as pairs of floats. */
  if (strcmp(tensor->dtype_name, "C64") == 0 && sized.rank < OAR_MAX_RANK) {
    tensor->dtype = sized.dtype = OAR_FLOAT32;
    sized.shape[sized.rank++] = 2;
  }
  tensor->shape.rank = sized.rank;
  memcpy(tensor->shape.sizes, sized.shape, sizeof sized.shape);
  tensor->offset = data_start + (size_t)range[0];
  tensor->size = (size_t)(range[1] - range[0]);
  bool fits = sized.dtype == OAR_DTYPE_NONE || oar_tensor_bytes(&sized) == tensor->size;
  return fits ? NULL : "has a size that does not fit its shape and dtype";
}

static oar_status append(oar_checkpoint *checkpoint, const oar_stored_tensor *tensor,
                         oar_error *error) {
  if (checkpoint->tensor_count == checkpoint->tensor_capacity) {
    size_t capacity = 2 * checkpoint->tensor_capacity + 64;
    oar_stored_tensor *grown = realloc(checkpoint->tensors, capacity * sizeof *grown);
    if (!grown)
      return oar_fail_to_allocate(error);
    checkpoint->tensors = grown;
    checkpoint->tensor_capacity = capacity;
  }
  checkpoint->tensors[checkpoint->tensor_count++] = *tensor;
  return OAR_OK;
}

static int compare_offsets(const void *left, const void *right) {
  const oar_stored_tensor *a = left, *b = right;
  return (a->offset > b->offset) - (a->offset < b->offset);
}

static int compare_names(const void *left, const void *right) {
  const oar_stored_tensor *a = left, *b = right;
  return strcmp(a->name, b->name);
}

static oar_status check_overlaps(oar_checkpoint *checkpoint, size_t first, oar_error *error) {
  size_t count = checkpoint->tensor_count - first, end = 0;
  if (count > 0)
    qsort(checkpoint->tensors + first, count, sizeof *checkpoint->tensors, compare_offsets);
  for (size_t i = first; i < checkpoint->tensor_count; ++i) {
    const oar_stored_tensor *tensor = &checkpoint->tensors[i];
    if (tensor->size == 0)
      continue;
    if (tensor->offset < end)
      return fail_invalid(checkpoint->files, tensor->name, "overlaps another tensor", error);
    end = tensor->offset + tensor->size;
  }
  return OAR_OK;
}

static oar_status add_file(oar_checkpoint *checkpoint, int folder, const char *name,
                           oar_error *error) {
  OAR_TRY(open_file(checkpoint, folder, name, error));
  oar_checkpoint_file *file = checkpoint->files;
  uint64_t length = UINT64_MAX;
  if (file->size >= sizeof length)
    OAR_TRY(read_exactly(file->descriptor, name, 0, sizeof length, &length, error));
  if (file->size < sizeof length || length > file->size - sizeof length)
    return fail_invalid(file, "", "it does not start with a whole header", error);
  if (length > MAX_JSON_BYTES)
    return fail_invalid(file, "", "its header is larger than the limit of 100 MB", error);

  oar_json json;
  OAR_TRY(read_json(file, sizeof length, length, &json, error));
  size_t earlier_count = checkpoint->tensor_count;
  const char *key;
  for (bool first = true; (key = oar_json_member(&json, first)); first = false) {
    if (strcmp(key, "__metadata__") == 0) {
      oar_json_skip(&json);
      continue;
    }
    oar_stored_tensor tensor = {.name = key, .descriptor = file->descriptor};
    const char *problem = read_entry(&json, sizeof length + length, file->size, &tensor);
    OAR_TRY(problem ? fail_invalid(file, key, problem, error) : append(checkpoint, &tensor, error));
  }
  if (!oar_json_finish(&json))
    return fail_invalid(file, "", "its header is not a JSON object", error);
  return check_overlaps(checkpoint, earlier_count, error);
}

static bool is_safetensors_name(const char *name) {
  const char *dot = strrchr(name, '.');
  return dot && strcmp(dot, SUFFIX) == 0 && name[0] != '.' && !strchr(name, '/');
}

static oar_status add_shard(oar_checkpoint *checkpoint, int folder, const char *name,
                            oar_error *error) {
  if (!is_safetensors_name(name))
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "%s names '%.300s', which is not a %s file of its folder", INDEX_FILE, name,
                    SUFFIX);
  for (const oar_checkpoint_file *file = checkpoint->files; file; file = file->next)
    if (strcmp(name, file->name) == 0)
      return OAR_OK;
  return add_file(checkpoint, folder, name, error);
}

static oar_status add_indexed_files(oar_checkpoint *checkpoint, int folder, oar_error *error) {
  OAR_TRY(open_file(checkpoint, folder, INDEX_FILE, error));
  oar_checkpoint_file *index = checkpoint->files;
  if (index->size > MAX_JSON_BYTES)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "%s is larger than the limit of 100 MB",
                    INDEX_FILE);
  oar_json json;
  OAR_TRY(read_json(index, 0, index->size, &json, error));
  if (strncmp(json.next, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
    json.next += strlen(BYTE_ORDER_MARK);
  const char *key;
  for (bool first = true; (key = oar_json_member(&json, first)); first = false) {
    if (strcmp(key, "weight_map") != 0) {
      oar_json_skip(&json);
      continue;
    }
    for (bool first_tensor = true; oar_json_member(&json, first_tensor); first_tensor = false) {
      const char *shard = oar_json_string(&json);
      if (!json.failed)
        OAR_TRY(add_shard(checkpoint, folder, shard, error));
    }
  }
  if (!oar_json_finish(&json) || checkpoint->files == index)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "%s is not JSON with a weight_map, in UTF-8",
                    INDEX_FILE);
  return OAR_OK;
}

/* As transformers chooses; a folder that is not one of its own gives all of its files. */
static oar_status add_folder(oar_checkpoint *checkpoint, DIR *listing, oar_error *error) {
  int folder = dirfd(listing);
  if (faccessat(folder, SINGLE_FILE, F_OK, 0) == 0)
    return add_file(checkpoint, folder, SINGLE_FILE, error);
  if (faccessat(folder, INDEX_FILE, F_OK, 0) == 0)
    return add_indexed_files(checkpoint, folder, error);
  for (const struct dirent *entry; (entry = readdir(listing));)
    if (is_safetensors_name(entry->d_name))
      OAR_TRY(add_file(checkpoint, folder, entry->d_name, error));
  return checkpoint->files ? OAR_OK
                           : oar_fail(error, OAR_IO_ERROR, "the folder has no %s file", SUFFIX);
}

oar_status oar_checkpoint_open(const char *path, oar_checkpoint *checkpoint, oar_error *error) {
  DIR *listing = opendir(path);
  oar_error cause;
  oar_status status = listing ? add_folder(checkpoint, listing, &cause)
                              : add_file(checkpoint, AT_FDCWD, path, &cause);
  bool is_folder = listing != NULL;
  if (listing)
    closedir(listing);
  if (status != OAR_OK)
    return is_folder ? oar_fail(error, status, "in %.300s: %s", path, cause.message)
                     : oar_fail(error, status, "%s", cause.message);

  oar_stored_tensor *tensors = checkpoint->tensors;
  if (tensors)
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_names);
  for (size_t i = 1; i < checkpoint->tensor_count; ++i)
    if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
      return oar_fail(error, OAR_INVALID_ARGUMENT, "%.300s holds two tensors named %.150s", path,
                      tensors[i].name);
  return OAR_OK;
}

void oar_checkpoint_close(oar_checkpoint *checkpoint) {
  while (checkpoint->files) {
    oar_checkpoint_file *file = checkpoint->files;
    checkpoint->files = file->next;
    if (file->descriptor >= 0)
      close(file->descriptor);
    free(file->text);
    free(file);
  }
  free(checkpoint->tensors);
}

const oar_stored_tensor *oar_checkpoint_find(const oar_checkpoint *checkpoint, const char *name) {
  const oar_stored_tensor key = {.name = name};
  return checkpoint->tensors ? bsearch(&key, checkpoint->tensors, checkpoint->tensor_count,
                                       sizeof key, compare_names)
                             : NULL;
}
