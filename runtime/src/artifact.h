/* The artifact as a container: a mapped file of regions, each with a checksum. */

#ifndef OAR_ARTIFACT_H
#define OAR_ARTIFACT_H

#include "mesh.h"

/* In place of a rank: the file is being checked, and will not run. */
enum { OAR_EVERY_RANK = -1 };

typedef struct oar_region {
  const char *name;
  /* NULL for a weight that the artifact leaves out. Of a sharded one, the rank's own shard. */
  const unsigned char *data;
  size_t size;
} oar_region;

typedef struct oar_entry oar_entry;

typedef struct oar_artifact {
  const unsigned char *file;
  size_t file_size;
  oar_allocation *allocations;
  /* The directory's checksum, which covers all the others. */
  uint64_t identity;
  oar_entry *entries;
  size_t entry_count;
  oar_mesh mesh;
  oar_region plan;
  oar_region code;
  oar_region *sections;
  size_t section_count;
  oar_region *weights;
  size_t weight_count;
} oar_artifact;

/* Reads and verifies only the directory. `artifact` starts zeroed, and must be closed whatever the
 * status. */
oar_status oar_artifact_open(const char *path, oar_artifact *artifact, oar_error *error);

/* Verifies all but the weights, and finds the rank's own shards. */
oar_status oar_artifact_verify(oar_artifact *artifact, int32_t rank, oar_error *error);

/* Verifies the rank's part of each weight that is `needed`, or of all if that is NULL. It unmaps
 * the other weights and shards. */
oar_status oar_artifact_verify_weights(const oar_artifact *artifact, int32_t rank,
                                       const bool *needed, oar_error *error);

/* NULL if there is none. */
const oar_region *oar_find_section(const oar_artifact *artifact, const char *name);

/* What it allocates lasts as long as the artifact. With no region, it can only allocate. */
oar_reader oar_region_reader(oar_artifact *artifact, const oar_region *region, oar_error *error);

void oar_artifact_close(oar_artifact *artifact);

#endif
