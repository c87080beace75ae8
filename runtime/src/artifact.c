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

/* How the directory starts. The first two fields are the same in every format version. */
typedef struct preamble {
  char magic[8];
  uint64_t version;
  uint64_t body_size;
  uint64_t body_checksum;
} preamble;

typedef enum region_kind { PLAN, CODE, SECTION, WEIGHT, ABSENT_WEIGHT } region_kind;
static const char *const REGION_KINDS[] = {"plan", "code", "section", "weight", "absent weight"};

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
static oar_region read_region(oar_reader *reader, const oar_artifact *artifact, region_kind kind,
                              size_t directory_start, size_t *end) {
  oar_region region = {.name = oar_read_string(reader)};
  size_t start = directory_start + oar_read_index(reader, artifact->file_size - directory_start + 1,
                                                  "a region starts outside the file");
  region.size =
      oar_read_index(reader, artifact->file_size - start + 1, "a region ends outside the file");
  region.data = artifact->file + start;
  uint64_t checksum = (uint64_t)oar_read_integer(reader);
  oar_require(reader, start >= *end && start % REGION_ALIGNMENT == 0, "a region is misplaced");
  for (size_t i = *end; i < start && reader->status == OAR_OK; ++i)
    oar_require(reader, artifact->file[i] == 0, "its padding is not zero");
  if (reader->status == OAR_OK && oar_checksum(region.data, region.size) != checksum)
    reader->status = oar_fail(reader->error, OAR_INVALID_ARTIFACT,
                              "the artifact is damaged: the %s%s%.200s fails its checksum",
                              REGION_KINDS[kind], *region.name ? " " : "", region.name);
  *end = start + region.size;
  return region;
}

static oar_region read_absent_weight(oar_reader *reader) {
  oar_region region = {.name = oar_read_string(reader)};
  region.size = oar_read_index(reader, INT64_MAX, "a weight has a negative size");
  return region;
}

static void read_regions(oar_reader *reader, oar_artifact *artifact, size_t directory_start,
                         size_t directory_end) {
  size_t count;
  artifact->weights = oar_read_list(reader, sizeof(oar_region), &count);
  artifact->sections = oar_reader_allocate(reader, count, sizeof(oar_region));
  size_t end = directory_end;
  for (size_t i = 0; i < count && reader->status == OAR_OK; ++i) {
    region_kind kind = oar_read_choice(reader, "region", REGION_KINDS, OAR_COUNT(REGION_KINDS));
    oar_region *region = kind == PLAN      ? &artifact->plan
                         : kind == CODE    ? &artifact->code
                         : kind == SECTION ? &artifact->sections[artifact->section_count++]
                                           : &artifact->weights[artifact->weight_count++];
    oar_require(reader, !region->data, "it has two plans or two code regions");
    *region = kind == ABSENT_WEIGHT ? read_absent_weight(reader)
                                    : read_region(reader, artifact, kind, directory_start, &end);
  }
  oar_require(reader, artifact->plan.data && artifact->code.data, "it lacks a plan or code");
  oar_require(reader, end == artifact->file_size, "bytes follow its last region");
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
  read_regions(&reader, artifact, start, start + sizeof head + head.body_size);
  return reader.status;
}

void oar_artifact_close(oar_artifact *artifact) {
  oar_free_allocations(artifact->allocations);
  if (artifact->file)
    munmap((void *)artifact->file, artifact->file_size);
}
