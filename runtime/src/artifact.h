/* The artifact as a container: a mapped file of regions, all verified against their checksums. */

#ifndef OAR_ARTIFACT_H
#define OAR_ARTIFACT_H

#include "reader.h"

typedef struct oar_region {
  const char *name;
  /* NULL for a weight that the artifact leaves out. */
  const unsigned char *data;
  size_t size;
} oar_region;

typedef struct oar_artifact {
  const unsigned char *file;
  size_t file_size;
  oar_allocation *allocations;
  oar_region plan;
  oar_region code;
  oar_region *sections;
  size_t section_count;
  oar_region *weights;
  size_t weight_count;
} oar_artifact;

/* `artifact` starts zeroed, and must be closed whatever the status. */
oar_status oar_artifact_open(const char *path, oar_artifact *artifact, oar_error *error);

void oar_artifact_close(oar_artifact *artifact);

#endif
