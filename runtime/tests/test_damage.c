/* No truncation or change of an artifact goes unnoticed, and none crashes the loader. */

#include "check.h"
#include "checksum.h"
#include "extremes.h"

static const char SCRATCH[] = "damaged.oar";

typedef struct image {
  unsigned char *bytes;
  size_t size;
  /* Offsets in the file. */
  size_t directory;
  size_t body;
  size_t body_size;
  size_t plan;
  size_t plan_size;
  size_t plan_checksum;
} image;

static size_t get_word(const image *file, size_t offset) {
  size_t word;
  memcpy(&word, file->bytes + offset, sizeof word);
  return word;
}

static void set_word(image *file, size_t offset, uint64_t word) {
  memcpy(file->bytes + offset, &word, sizeof word);
}

/* Follows docs/artifact-format.md. The plan is the first region. */
static image read_image(const char *path) {
  image file;
  file.bytes = read_file(path, &file.size);
  file.directory = 8 + get_word(&file, 0);
  file.body_size = get_word(&file, file.directory + 16);
  file.body = file.directory + 32;
  size_t after_names = file.body + 24 + 16 + 16;
  file.plan = file.directory + get_word(&file, after_names);
  file.plan_size = get_word(&file, after_names + 8);
  file.plan_checksum = after_names + 16;
  return file;
}

/* Loading a sharded artifact would need a job. */
static bool is_sharded;

static void check_refused(const unsigned char *bytes, size_t size) {
  oar_model *model;
  oar_plan plan = {0};
  write_file(SCRATCH, bytes, size);
  oar_status status = is_sharded ? oar_plan_open(SCRATCH, &plan, &error)
                                 : oar_model_load(SCRATCH, NULL, &model, &error);
  oar_plan_close(&plan);
  CHECK(status == OAR_INVALID_ARTIFACT ||
        (status == OAR_UNSUPPORTED && strstr(error.message, "format version")));
}

static void test_truncations_and_flips(image *file) {
  for (size_t size = 1; size < file->size; ++size) {
    check_refused(file->bytes, size);
    CHECK(strstr(error.message, "truncated"));
  }
  for (size_t i = 0; i < file->size; ++i) {
    unsigned char bit = (unsigned char)(1 << (i + i / 8) % 8);
    file->bytes[i] ^= bit;
    check_refused(file->bytes, file->size);
    file->bytes[i] ^= bit;
  }
}

/* Never runs a kernel: a plan can lie to its kernels in ways that no loader can see. */
static bool opens(const image *file) {
  write_file(SCRATCH, file->bytes, file->size);
  oar_plan plan = {0};
  oar_status status = oar_plan_open(SCRATCH, &plan, &error);
  for (size_t i = 0; status == OAR_OK && i < plan.entry_point_count; ++i)
    bind_extremes(&plan, &plan.entry_points[i]);
  oar_plan_close(&plan);
  return status == OAR_OK;
}

static void seal(image *file, bool plan_too) {
  if (plan_too)
    set_word(file, file->plan_checksum, oar_checksum(file->bytes + file->plan, file->plan_size));
  set_word(file, file->directory + 24, oar_checksum(file->bytes + file->body, file->body_size));
}

static void test_damage_behind_checksums(image *file, size_t start, size_t size) {
  bool in_plan = start == file->plan;
  size_t refused = 0;
  for (size_t offset = start; offset < start + size; offset += 8) {
    uint64_t was = get_word(file, offset);
    const uint64_t words[] = {0,         1,       was + 1,    was - 1,    was + 8,         was + 64,
                              INT64_MAX, 1 << 20, UINT64_MAX, 1ull << 63, (1ull << 61) + 1};
    for (size_t i = 0; i < sizeof words / sizeof *words; ++i) {
      set_word(file, offset, words[i]);
      seal(file, in_plan);
      if (!opens(file)) {
        CHECK(!in_plan || !strstr(error.message, "checksum"));
        ++refused;
      }
    }
    set_word(file, offset, was);
  }
  seal(file, true);
  CHECK(refused > size / 8 && opens(file));
}

int main(void) {
  const char *paths[] = {"affine.oar", "accumulator.oar", "every_kind.oar"};
  for (size_t i = 0; i < OAR_COUNT(paths); ++i) {
    image file = read_image(paths[i]);
    is_sharded = i == 2;
    test_truncations_and_flips(&file);
    test_damage_behind_checksums(&file, file.body, file.body_size);
    test_damage_behind_checksums(&file, file.plan, file.plan_size);
    free(file.bytes);
  }
}
