/* A file that appears whole or not at all. */

#ifndef OAR_ATOMIC_FILE_H
#define OAR_ATOMIC_FILE_H

#include <limits.h>
#include <stdio.h>

#include "oarlock.h"

typedef struct atomic_file {
  FILE *stream;
  char target[PATH_MAX];
  char draft[PATH_MAX + 32];
  /* The draft has no name yet, so even SIGKILL cannot leave it behind. */
  bool is_unnamed;
} atomic_file;

oar_status atomic_file_open(const char *path, atomic_file *file, oar_error *error);

/* Closes the stream, and puts the file in place unless a write has failed. */
oar_status atomic_file_finish(atomic_file *file, oar_error *error);

#endif
