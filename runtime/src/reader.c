#include "reader.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "the runtime needs a little-endian, 64-bit machine");

enum { WORD_BYTES = 8 };

struct oar_allocation {
  oar_allocation *next;
  max_align_t items[];
};

void oar_free_allocations(oar_allocation *first) {
  while (first) {
    oar_allocation *next = first->next;
    free(first);
    first = next;
  }
}

void oar_require(oar_reader *reader, bool holds, const char *problem) {
  if (!holds && reader->status == OAR_OK)
    reader->status =
        oar_fail(reader->error, OAR_INVALID_ARTIFACT, "the artifact is damaged: %s", problem);
}

void oar_refuse(oar_reader *reader, const char *what, const char *name) {
  if (reader->status == OAR_OK)
    reader->status = oar_fail(reader->error, OAR_UNSUPPORTED,
                              "the artifact uses the %s '%.100s', which this runtime lacks; "
                              "upgrade Oarlock",
                              what, name);
}

void *oar_reader_allocate(oar_reader *reader, size_t count, size_t item_size) {
  if (reader->status != OAR_OK)
    return NULL;
  /* The file's size bounds every count, so this cannot overflow. */
  oar_allocation *allocation = calloc(1, sizeof *allocation + count * item_size);
  if (!allocation) {
    reader->status = oar_fail_to_allocate(reader->error);
    return NULL;
  }
  allocation->next = *reader->allocations;
  *reader->allocations = allocation;
  return allocation->items;
}

static const void *take(oar_reader *reader, size_t size) {
  oar_require(reader, size <= reader->left, "a record is cut short");
  if (reader->status != OAR_OK)
    return NULL;
  const void *taken = reader->next;
  reader->next += size;
  reader->left -= size;
  return taken;
}

int64_t oar_read_integer(oar_reader *reader) {
  int64_t value = 0;
  const void *word = take(reader, WORD_BYTES);
  if (word)
    memcpy(&value, word, WORD_BYTES);
  return value;
}

size_t oar_read_index(oar_reader *reader, size_t limit, const char *problem) {
  size_t index = (size_t)oar_read_integer(reader);
  oar_require(reader, index < limit, problem);
  return reader->status == OAR_OK ? index : 0;
}

const char *oar_read_string(oar_reader *reader) {
  size_t length = oar_read_index(reader, reader->left, "a string is too long");
  const char *text = take(reader, (length / WORD_BYTES + 1) * WORD_BYTES);
  oar_require(reader, text && memchr(text, 0, length + 1) == text + length,
              "a string has the wrong length");
  return reader->status == OAR_OK ? text : "";
}

size_t oar_read_choice(oar_reader *reader, const char *what, const char *const *names,
                       size_t count) {
  const char *name = oar_read_string(reader);
  for (size_t i = 0; i < count; ++i)
    if (strcmp(name, names[i]) == 0)
      return i;
  oar_refuse(reader, what, name);
  return 0;
}

void *oar_read_list(oar_reader *reader, size_t item_size, size_t *count) {
  /* Each item takes a word or more. */
  size_t length = oar_read_index(reader, reader->left / WORD_BYTES, "a list is too long");
  void *items = oar_reader_allocate(reader, length, item_size);
  *count = items ? length : 0;
  return items;
}

const char **oar_read_strings(oar_reader *reader, size_t *count) {
  const char **strings = oar_read_list(reader, sizeof *strings, count);
  for (size_t i = 0; i < *count; ++i)
    strings[i] = oar_read_string(reader);
  return strings;
}
