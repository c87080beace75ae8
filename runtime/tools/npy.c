#include "npy.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dtype.h"
#include "error.h"

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof MAGIC - 1, HEADER_ALIGNMENT = 64 };

/* The format has no codes for the narrow floats, which it keeps as raw bytes. */
static const char *const CODES[] = {
    [OAR_BOOL] = "b1",           [OAR_UINT8] = "u1",         [OAR_INT8] = "i1",
    [OAR_UINT16] = "u2",         [OAR_INT16] = "i2",         [OAR_UINT32] = "u4",
    [OAR_INT32] = "i4",          [OAR_UINT64] = "u8",        [OAR_INT64] = "i8",
    [OAR_FLOAT16] = "f2",        [OAR_BFLOAT16] = "V2",      [OAR_FLOAT32] = "f4",
    [OAR_FLOAT64] = "f8",        [OAR_FLOAT8_E4M3FN] = "V1", [OAR_FLOAT8_E5M2] = "V1",
    [OAR_FLOAT8_E8M0FNU] = "V1", [OAR_FLOAT4_E2M1FN] = "V1", [OAR_COMPLEX64] = "c8",
    [OAR_COMPLEX128] = "c16",
};

static oar_dtype parse_dtype(const char *text, oar_dtype wanted) {
  if (*text != '<' && *text != '|')
    return OAR_DTYPE_NONE;
  if (strcmp(text + 1, CODES[wanted]) == 0)
    return wanted;
  if (strcmp(text + 1, "f1") == 0) /* ml_dtypes' own spelling. */
    return OAR_FLOAT8_E5M2;
  for (size_t dtype = OAR_DTYPE_NONE + 1; dtype < sizeof CODES / sizeof *CODES; ++dtype)
    if (text[1] != 'V' && strcmp(text + 1, CODES[dtype]) == 0)
      return (oar_dtype)dtype;
  return OAR_DTYPE_NONE;
}

/* NumPy's own limit. */
enum { MAX_HEADER_BYTES = 10000 };

/* What follows `key` in the header, or an empty string. */
static const char *after(const char *header, const char *key) {
  const char *found = strstr(header, key);
  return found ? found + strlen(key) : "";
}

static bool parse_shape(const char *text, oar_tensor *tensor) {
  for (char *end; *text != ')'; text = end + strspn(end, ", ")) {
    int64_t size = strtoll(text, &end, 10);
    if (end == text || tensor->rank == OAR_MAX_RANK)
      return false;
    tensor->shape[tensor->rank++] = size;
  }
  return true;
}

/* Copies the header's text out, and returns where the elements start; 0 if there is no header. */
static size_t read_header(const unsigned char *data, size_t size, char *text, size_t capacity) {
  if (size < MAGIC_BYTES + 6 || memcmp(data, MAGIC, MAGIC_BYTES) != 0)
    return 0;
  size_t length = 0, length_bytes = data[MAGIC_BYTES] == 1 ? 2 : 4;
  size_t start = MAGIC_BYTES + 2 + length_bytes;
  memcpy(&length, data + MAGIC_BYTES + 2, length_bytes);
  if (length > size - start)
    return 0;
  size_t kept = length < capacity ? length : capacity - 1;
  memcpy(text, data + start, kept);
  text[kept] = '\0';
  return start + length;
}

oar_status npy_view(unsigned char *data, size_t size, const oar_tensor_info *info,
                    oar_tensor *tensor, int64_t *strides, oar_error *error) {
  char header[MAX_HEADER_BYTES], code[32] = "unknown";
  size_t start = read_header(data, size, header, sizeof header);
  *tensor = (oar_tensor){.data = data + start};
  if (start > MAX_HEADER_BYTES)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "input '%s' has a header of more than %d bytes",
                    info->name, MAX_HEADER_BYTES);
  if (start == 0 || !parse_shape(after(header, "'shape': ("), tensor))
    return oar_fail(error, OAR_INVALID_ARGUMENT, "input '%s' is not an array of at most %d axes",
                    info->name, OAR_MAX_RANK);
  sscanf(after(header, "'descr': '"), "%31[^']", code);
  tensor->dtype = parse_dtype(code, info->dtype);
  if (tensor->dtype == OAR_DTYPE_NONE)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "input '%s' has dtype %s, but must have dtype %s",
                    info->name, code, oar_dtype_name(info->dtype));
  if (oar_tensor_bytes(tensor) != size - start)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "input '%s' has the wrong length for its shape",
                    info->name);
  if (*after(header, "'fortran_order': ") == 'T' && size > start) {
    for (int32_t axis = 0; axis < tensor->rank; ++axis)
      strides[axis] = axis == 0 ? (int64_t)oar_dtype_size(tensor->dtype)
                                : strides[axis - 1] * tensor->shape[axis - 1];
    tensor->strides = strides;
  }
  return OAR_OK;
}

size_t npy_describe(const oar_tensor *tensor, npy_header *header) {
  enum { TEXT_START = MAGIC_BYTES + 4 };
  char *next = header->bytes + TEXT_START;
  next +=
      sprintf(next, "{'descr': '<%s', 'fortran_order': False, 'shape': (", CODES[tensor->dtype]);
  for (int32_t axis = 0; axis < tensor->rank; ++axis)
    next += sprintf(next, "%" PRId64 ", ", tensor->shape[axis]);
  next += sprintf(next, ")}");
  while ((next + 1 - header->bytes) % HEADER_ALIGNMENT != 0)
    *next++ = ' ';
  *next++ = '\n';

  size_t size = (size_t)(next - header->bytes);
  const uint8_t version[2] = {1, 0};
  uint16_t length = (uint16_t)(size - TEXT_START);
  memcpy(header->bytes, MAGIC, MAGIC_BYTES);
  memcpy(header->bytes + MAGIC_BYTES, version, sizeof version);
  memcpy(header->bytes + MAGIC_BYTES + sizeof version, &length, sizeof length);
  return size;
}
