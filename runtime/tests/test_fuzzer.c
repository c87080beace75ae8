/* The fuzzer's harness takes its seeds, and most of its changes get past the checksums. */

#include "check.h"
#include "fuzzing.h"

enum { ROUNDS = 300, ROOM = 4096 };

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity) {
  (void)capacity;
  if (size > 0)
    data[(size_t)rand() % size] ^= (uint8_t)(1 << rand() % 8);
  return size;
}

static void replay(const char *path) {
  size_t size, stopped_by_checksum = 0, refused = 0;
  unsigned char *seed = read_file(path, &size), *input = malloc(size + ROOM);
  CHECK_OK(read_without_running(seed, size, &error));
  for (unsigned round = 0; round < ROUNDS; ++round) {
    size_t changed = LLVMFuzzerCustomMutator(memcpy(input, seed, size), size, size + ROOM, round);
    if (read_without_running(input, changed, &error) != OAR_OK)
      ++*(strstr(error.message, "checksum") ? &stopped_by_checksum : &refused);
  }
  CHECK(stopped_by_checksum < ROUNDS / 10 && refused > ROUNDS / 4);
  free(input);
  free(seed);
}

int main(void) {
  const char *paths[] = {"accumulator.oar", "weightless_remote.oar", "box_cuda.oar",
                         "every_kind.oar", "bound_by_rank.oar"};
  for (size_t i = 0; i < sizeof paths / sizeof *paths; ++i)
    replay(paths[i]);
}
