/* ZIP archives whose members are stored, not compressed: what numpy.savez writes. */

#ifndef OAR_ZIP_H
#define OAR_ZIP_H

#include <stdio.h>

#include "oarlock.h"

typedef struct zip_member {
  /* Not terminated. */
  const char *name;
  size_t name_length;
  unsigned char *data;
  size_t size;
} zip_member;

typedef struct zip_reader {
  unsigned char *archive;
  size_t size;
  size_t next_entry;
  size_t members_left;
} zip_reader;

oar_status zip_open(unsigned char *archive, size_t size, zip_reader *reader, oar_error *error);

/* Verifies the member's CRC. Call it while `members_left` is positive. */
oar_status zip_next(zip_reader *reader, zip_member *member, oar_error *error);

/* A member to write, named `stem` + `suffix`, that holds `head` and then `body`. */
typedef struct zip_entry {
  const char *stem;
  const char *suffix;
  const void *head;
  size_t head_size;
  const void *body;
  size_t body_size;
  /* Set by zip_write. */
  uint32_t crc;
  uint64_t offset;
} zip_entry;

/* Writes to the start of an empty file. Failures show in the file's error indicator. */
void zip_write(FILE *file, zip_entry *entries, size_t count);

#endif
