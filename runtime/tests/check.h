/* Assertions and files for the C tests. A test is a program that exits with 0. */

#ifndef OAR_TESTS_CHECK_H
#define OAR_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "oarlock.h"

/* Tests pass this to whatever takes an oar_error. */
static _Thread_local oar_error error;

#define CHECK(condition)                                                                           \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", __FILE__, __LINE__, #condition,       \
              error.message);                                                                      \
      abort();                                                                                     \
    }                                                                                              \
  } while (0)

#define CHECK_OK(call) CHECK((call) == OAR_OK)

#define CHECK_FAILS(call, status, words) CHECK((call) == (status) && strstr(error.message, words))

static inline unsigned char *read_file(const char *path, size_t *size) {
  FILE *file = fopen(path, "rb");
  CHECK(file && fseek(file, 0, SEEK_END) == 0);
  *size = (size_t)ftell(file);
  rewind(file);
  unsigned char *data = malloc(*size);
  CHECK(data && fread(data, 1, *size, file) == *size);
  fclose(file);
  return data;
}

static inline void write_file(const char *path, const void *data, size_t size) {
  /* Truncating an old file would make ext4 flush the new one. */
  remove(path);
  FILE *file = fopen(path, "wb");
  CHECK(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

#endif
