/* Reads the words and strings of an artifact's binary parts.
 *
 * The first failure sticks. Every later read gives zero, an empty string or an empty array, so a
 * decoder needs to look at `status` only before it follows an index that it has read. */

#ifndef OAR_READER_H
#define OAR_READER_H

#include "oarlock.h"

#define OAR_COUNT(array) (sizeof(array) / sizeof *(array))

/* A list of allocations that are freed together. */
typedef struct oar_allocation oar_allocation;

void oar_free_allocations(oar_allocation *first);

typedef struct oar_reader {
  const unsigned char *next;
  size_t left;
  oar_allocation **allocations;
  oar_status status;
  oar_error *error;
} oar_reader;

/* Fails as a damaged artifact unless `holds`. */
void oar_require(oar_reader *reader, bool holds, const char *problem);

/* Fails because the artifact uses the `what` called `name`, which this runtime lacks. */
void oar_refuse(oar_reader *reader, const char *what, const char *name);

/* Zeroed memory that joins the reader's allocations; NULL once the reader has failed. */
void *oar_reader_allocate(oar_reader *reader, size_t count, size_t item_size);

int64_t oar_read_integer(oar_reader *reader);

/* An integer in [0, limit). */
size_t oar_read_index(oar_reader *reader, size_t limit, const char *problem);

/* Points into the bytes being read. */
const char *oar_read_string(oar_reader *reader);

/* The position of a string among `names`. Any other string is refused by name. */
size_t oar_read_choice(oar_reader *reader, const char *what, const char *const *names,
                       size_t count);

/* Reads a list's length, and returns room for its items. */
void *oar_read_list(oar_reader *reader, size_t item_size, size_t *count);

const char **oar_read_strings(oar_reader *reader, size_t *count);

#endif
