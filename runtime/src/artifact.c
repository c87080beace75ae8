#include "artifact.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checksum.h"
#include "error.h"

enum { FORMAT_VERSION = 1, REGION_ALIGNMENT = 64 };
/* The safetensors format's own limit. */
enum { MAX_HEADER_BYTES = 100 * 1000 * 1000 };

/* How the directory starts. The first two fields are the same in every format version. */
typedef struct preamble {
  char magic[8];
  uint64_t version;
  uint64_t body_size;
  uint64_t body_checksum;
} preamble;

typedef enum entry_kind {
  PLAN,
  CODE,
  SECTION,
  WEIGHT,
  SHARD,
  /* These have no bytes of their own. */
  ABSENT_WEIGHT,
  SHARDED_WEIGHT,
  MESH_AXIS,
} entry_kind;
static const char *const ENTRY_KINDS[] = {"plan",  "code",          "section",        "weight",
                                          "shard", "absent weight", "sharded weight", "mesh axis"};

/* One line of the directory. */
struct oar_entry {
  entry_kind kind;
  oar_region region;
  /* The zeros that precede the region. */
  size_t padding;
  uint64_t checksum;
  /* A sharded weight's axes, and how many of its shards have been listed. */
  oar_axes axes;
  int32_t shard_count;
  /* A weight's own index. A shard's weight, and its position on that weight's axes. */
  size_t weight;
  const oar_axes *split;
  int32_t position;
};

typedef struct directory {
  oar_reader *reader;
  oar_artifact *artifact;
  /* Offsets in the file: of the directory, and of the end of the last region. */
  size_t start;
  size_t end;
  /* By weight. */
  oar_entry **weights;
} directory;

static oar_status map_descriptor(int descriptor, oar_artifact *artifact, oar_error *error) {
  struct stat file;
  if (fstat(descriptor, &file) != 0)
    return oar_fail(error, OAR_IO_ERROR, "%s", strerror(errno));
  if (!S_ISREG(file.st_mode))
    return oar_fail(error, OAR_IO_ERROR, "it is not a regular file");
  if (file.st_size == 0)
    return oar_fail(error, OAR_INVALID_ARTIFACT, "the file is empty");
  void *mapping = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (mapping == MAP_FAILED)
    return oar_fail(error, OAR_IO_ERROR, "it cannot be mapped: %s", strerror(errno));
  artifact->file = mapping;
  artifact->file_size = (size_t)file.st_size;
  /* Where the file system can, the weights then take fewer faults and TLB entries. */
  madvise(mapping, artifact->file_size, MADV_HUGEPAGE);
  return OAR_OK;
}

static oar_status map_file(const char *path, oar_artifact *artifact, oar_error *error) {
  /* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    return oar_fail(error, OAR_IO_ERROR, "%s", strerror(errno));
  oar_status status = map_descriptor(descriptor, artifact, error);
  close(descriptor);
  return status;
}

static oar_status fail_early_end(const oar_artifact *artifact, oar_error *error) {
  return oar_fail(error, OAR_INVALID_ARTIFACT,
                  "the artifact is truncated or damaged: its %zu bytes end inside its header",
                  artifact->file_size);
}

/* The directory follows safetensors' header, which is a length and then a JSON object. */
static oar_status find_directory(const oar_artifact *artifact, size_t *start, preamble *head,
                                 oar_error *error) {
  uint64_t json_size;
  if (artifact->file_size <= sizeof json_size || artifact->file[sizeof json_size] != '{')
    return oar_fail(error, OAR_INVALID_ARTIFACT,
                    "the file is not an Oarlock artifact, or its header is truncated or damaged");
  memcpy(&json_size, artifact->file, sizeof json_size);
  if (json_size > artifact->file_size - sizeof json_size)
    return fail_early_end(artifact, error);
  if (json_size > MAX_HEADER_BYTES)
    return oar_fail(error, OAR_INVALID_ARTIFACT,
                    "the artifact's header has %" PRIu64 " bytes, and the limit is %d", json_size,
                    MAX_HEADER_BYTES);
  *start = sizeof json_size + json_size;
  size_t left = artifact->file_size - *start;
  if (memcmp(artifact->file + *start, "OARLOCK", left < 8 ? left : 8) != 0)
    return oar_fail(error, OAR_INVALID_ARTIFACT,
                    "the file is not an Oarlock artifact, or its header is damaged");
  if (left < sizeof *head)
    return fail_early_end(artifact, error);
  memcpy(head, artifact->file + *start, sizeof *head);
  if (head->version > FORMAT_VERSION)
    return oar_fail(error, OAR_UNSUPPORTED,
                    "the artifact has format version %" PRIu64
                    ", which is newer than this runtime's version %d; upgrade Oarlock",
                    head->version, FORMAT_VERSION);
  if (head->body_size > left - sizeof *head)
    return fail_early_end(artifact, error);
  return OAR_OK;
}

/* Regions follow each other with only zeros between them, so no byte of the file goes unchecked. */
static void read_extent(directory *self, oar_entry *entry) {
  oar_reader *reader = self->reader;
  size_t file_size = self->artifact->file_size;
  size_t start = self->start + oar_read_index(reader, file_size - self->start + 1,
                                              "a region starts outside the file");
  entry->region.size =
      oar_read_index(reader, file_size - start + 1, "a region ends outside the file");
  entry->region.data = self->artifact->file + start;
  entry->checksum = (uint64_t)oar_read_integer(reader);
  oar_require(reader, start >= self->end && start % REGION_ALIGNMENT == 0, "a region is misplaced");
  entry->padding = start - self->end;
  self->end = start + entry->region.size;
}

static void read_shard(directory *self, oar_entry *shard) {
  oar_reader *reader = self->reader;
  shard->weight = oar_read_index(reader, self->artifact->weight_count, "a shard names no weight");
  shard->position = (int32_t)oar_read_index(reader, OAR_MAX_RANKS, "a shard has no position");
  read_extent(self, shard);
  if (reader->status != OAR_OK)
    return;
  oar_entry *weight = self->weights[shard->weight];
  oar_require(reader,
              weight->kind == SHARDED_WEIGHT && weight->region.size == shard->region.size &&
                  shard->position == weight->shard_count++,
              "a shard does not fit its weight");
  shard->split = &weight->axes;
}

static void read_entry(directory *self, oar_entry *entry) {
  oar_reader *reader = self->reader;
  oar_artifact *artifact = self->artifact;
  entry_kind kind = oar_read_choice(reader, "region", ENTRY_KINDS, OAR_COUNT(ENTRY_KINDS));
  entry->kind = kind;
  if (kind == MESH_AXIS) {
    oar_read_mesh_axis(reader, &artifact->mesh);
    return;
  }
  entry->region.name = oar_read_string(reader);
  if (kind == SHARD) {
    read_shard(self, entry);
    return;
  }
  if (kind == ABSENT_WEIGHT || kind == SHARDED_WEIGHT)
    entry->region.size = oar_read_index(reader, INT64_MAX, "a weight has a negative size");
  else
    read_extent(self, entry);
  if (kind == SHARDED_WEIGHT)
    entry->axes = oar_read_axes(reader, &artifact->mesh);

  if (kind == PLAN || kind == CODE) {
    oar_region *region = kind == PLAN ? &artifact->plan : &artifact->code;
    oar_require(reader, !region->data, "it has two plans or two code regions");
    *region = entry->region;
  } else if (kind == SECTION) {
    artifact->sections[artifact->section_count++] = entry->region;
  } else {
    self->weights[entry->weight = artifact->weight_count] = entry;
    artifact->weights[artifact->weight_count++] = entry->region;
  }
}

static void read_entries(directory *self) {
  oar_reader *reader = self->reader;
  oar_artifact *artifact = self->artifact;
  artifact->entries = oar_read_list(reader, sizeof(oar_entry), &artifact->entry_count);
  size_t count = artifact->entry_count;
  artifact->weights = oar_reader_allocate(reader, count, sizeof(oar_region));
  artifact->sections = oar_reader_allocate(reader, count, sizeof(oar_region));
  self->weights = oar_reader_allocate(reader, count, sizeof *self->weights);
  for (size_t i = 0; i < count && reader->status == OAR_OK; ++i)
    read_entry(self, &artifact->entries[i]);
  for (size_t i = 0; i < artifact->weight_count; ++i) {
    const oar_entry *weight = self->weights[i];
    oar_require(reader,
                weight->kind != SHARDED_WEIGHT ||
                    weight->shard_count == oar_group_size(&artifact->mesh, &weight->axes),
                "a weight has the wrong number of shards");
  }
  oar_require(reader, artifact->plan.data && artifact->code.data, "it lacks a plan or code");
  oar_require(reader, self->end == artifact->file_size, "bytes follow its last region");
  oar_require(reader, reader->left == 0, "bytes follow its directory");
}

oar_status oar_artifact_open(const char *path, oar_artifact *artifact, oar_error *error) {
  size_t start = 0;
  preamble head = {0};
  OAR_TRY(map_file(path, artifact, error));
  OAR_TRY(find_directory(artifact, &start, &head, error));

  oar_reader reader = {.next = artifact->file + start + sizeof head,
                       .left = head.body_size,
                       .allocations = &artifact->allocations,
                       .error = error};
  oar_require(&reader, head.version > 0, "its format version is 0");
  oar_require(&reader, oar_checksum(reader.next, reader.left) == head.body_checksum,
              "the directory fails its checksum");
  size_t full_size = (size_t)oar_read_integer(&reader);
  if (artifact->file_size < full_size)
    return oar_fail(error, OAR_INVALID_ARTIFACT,
                    "the artifact is truncated: it has %zu of its %zu bytes", artifact->file_size,
                    full_size);
  oar_require(&reader, artifact->file_size == full_size, "bytes follow its end");
  uint64_t header_checksum = (uint64_t)oar_read_integer(&reader);
  oar_require(&reader, oar_checksum(artifact->file, start) == header_checksum,
              "the header fails its checksum");
  artifact->identity = head.body_checksum;
  read_entries(&(directory){&reader, artifact, start, start + sizeof head + head.body_size, NULL});
  return reader.status;
}

static oar_status verify_entry(const oar_entry *entry, oar_error *error) {
  const oar_region *region = &entry->region;
  for (const unsigned char *byte = region->data - entry->padding; byte < region->data; ++byte)
    if (*byte != 0)
      return oar_fail(error, OAR_INVALID_ARTIFACT,
                      "the artifact is damaged: its padding is not zero");
  if (oar_checksum(region->data, region->size) == entry->checksum)
    return OAR_OK;
  if (entry->kind == SHARD)
    return oar_fail(error, OAR_INVALID_ARTIFACT,
                    "the artifact is damaged: shard %" PRId32
                    " of the weight %.200s fails its checksum",
                    entry->position, region->name);
  return oar_fail(error, OAR_INVALID_ARTIFACT,
                  "the artifact is damaged: the %s%s%.200s fails its checksum",
                  ENTRY_KINDS[entry->kind], *region->name ? " " : "", region->name);
}

static bool is_weight(const oar_entry *entry) {
  return entry->kind == WEIGHT || entry->kind == SHARD;
}

static bool is_used_by(const oar_artifact *artifact, const oar_entry *entry, int32_t rank,
                       const bool *needed) {
  if (needed && is_weight(entry) && !needed[entry->weight])
    return false;
  if (entry->kind != SHARD)
    return entry->region.data != NULL;
  return rank == OAR_EVERY_RANK ||
         entry->position == oar_group_position(&artifact->mesh, entry->split, rank);
}

/* The addresses stay reserved, so that closing unmaps nothing of anyone else's. */
static oar_status unmap_whole_pages(uintptr_t begin, uintptr_t end, oar_error *error) {
  uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
  begin = (begin + page - 1) / page * page;
  end = end / page * page;
  if (begin < end && mmap((void *)begin, end - begin, PROT_NONE,
                          MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
    return oar_fail(error, OAR_IO_ERROR, "it cannot be mapped: %s", strerror(errno));
  return OAR_OK;
}

static oar_status unmap_unused(const oar_artifact *artifact, int32_t rank, const bool *needed,
                               oar_error *error) {
  uintptr_t file_end = (uintptr_t)artifact->file + artifact->file_size, used_end = file_end;
  for (size_t i = 0; i < artifact->entry_count; ++i) {
    const oar_entry *entry = &artifact->entries[i];
    if (!is_used_by(artifact, entry, rank, needed))
      continue;
    OAR_TRY(unmap_whole_pages(used_end, (uintptr_t)entry->region.data - entry->padding, error));
    used_end = (uintptr_t)entry->region.data + entry->region.size;
  }
  return unmap_whole_pages(used_end, file_end, error);
}

oar_status oar_artifact_verify(oar_artifact *artifact, int32_t rank, oar_error *error) {
  for (size_t i = 0; i < artifact->entry_count; ++i) {
    const oar_entry *entry = &artifact->entries[i];
    if (!is_used_by(artifact, entry, rank, NULL))
      continue;
    if (entry->kind == SHARD)
      artifact->weights[entry->weight].data = entry->region.data;
    if (!is_weight(entry))
      OAR_TRY(verify_entry(entry, error));
  }
  return OAR_OK;
}

oar_status oar_artifact_verify_weights(const oar_artifact *artifact, int32_t rank,
                                       const bool *needed, oar_error *error) {
  OAR_TRY(unmap_unused(artifact, rank, needed, error));
  for (size_t i = 0; i < artifact->entry_count; ++i) {
    const oar_entry *entry = &artifact->entries[i];
    if (is_weight(entry) && is_used_by(artifact, entry, rank, needed))
      OAR_TRY(verify_entry(entry, error));
  }
  return OAR_OK;
}

const oar_region *oar_find_section(const oar_artifact *artifact, const char *name) {
  for (size_t i = 0; i < artifact->section_count; ++i)
    if (strcmp(name, artifact->sections[i].name) == 0)
      return &artifact->sections[i];
  return NULL;
}

oar_reader oar_region_reader(oar_artifact *artifact, const oar_region *region, oar_error *error) {
  return (oar_reader){.next = region ? region->data : NULL,
                      .left = region ? region->size : 0,
                      .allocations = &artifact->allocations,
                      .error = error};
}

void oar_artifact_close(oar_artifact *artifact) {
  oar_free_allocations(artifact->allocations);
  if (artifact->file)
    munmap((void *)artifact->file, artifact->file_size);
}
