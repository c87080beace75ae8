/* The fastest that some threads can read memory. benchmarks/generation.py builds and calls it. */

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_THREADS = 1024, LINE = 64 };

typedef uint64_t half_line __attribute__((vector_size(LINE / 2), aligned(8)));

typedef struct share {
  const char *start;
  size_t bytes;
  size_t streams;
  uint64_t sum;
} share;

static void *read_share(void *argument) {
  share *own = argument;
  size_t length = own->bytes / own->streams / LINE * LINE;
  half_line low = {0}, high = {0};
  for (size_t offset = 0; offset < length; offset += LINE)
    for (size_t stream = 0; stream < own->streams; ++stream) {
      const char *line = own->start + stream * length + offset;
      low += ((const half_line *)line)[0];
      high += ((const half_line *)line)[1];
    }
  low += high;
  own->sum = low[0] + low[1] + low[2] + low[3];
  return NULL;
}

/* Each thread reads its share as `streams` runs side by side. Returns the sum of the words. */
uint64_t read_all(const char *data, size_t bytes, size_t threads, size_t streams) {
  static share shares[MOST_THREADS];
  static pthread_t workers[MOST_THREADS];
  for (size_t i = 0; i < threads; ++i) {
    shares[i] = (share){data + bytes / threads / LINE * LINE * i, bytes / threads, streams, 0};
    if (i > 0)
      pthread_create(&workers[i], NULL, read_share, &shares[i]);
  }
  read_share(&shares[0]);
  for (size_t i = 1; i < threads; ++i) {
    pthread_join(workers[i], NULL);
    shares[0].sum += shares[i].sum;
  }
  return shares[0].sum;
}
