/* The thread pool runs each item once, whatever the sizes and the timing. */

#include <stdatomic.h>
#include <unistd.h>

#include "check.h"
#include "cpu/pool.h"

enum { THREADS = 4, MOST_RANGES = 256 };

typedef struct range {
  int64_t begin;
  int64_t end;
  int thread;
} range;

typedef struct record {
  atomic_int count;
  range ranges[MOST_RANGES];
  /* This thread sleeps in each range; -1 for none. */
  int slow_thread;
} record;

static void note_range(void *job, int64_t begin, int64_t end, int thread) {
  record *seen = job;
  int index = seen->count++;
  CHECK(index < MOST_RANGES);
  if (thread == seen->slow_thread)
    usleep(100 * 1000);
  seen->ranges[index] = (range){begin, end, thread};
}

static int by_begin(const void *left, const void *right) {
  const range *a = left, *b = right;
  return (a->begin > b->begin) - (a->begin < b->begin);
}

/* Returns how many items the caller ran. */
static int64_t check_launch(oar_pool *pool, int64_t work, int64_t grain, int slow_thread) {
  record seen = {.slow_thread = slow_thread};
  oar_pool_run(pool, note_range, &seen, work, grain);
  qsort(seen.ranges, (size_t)seen.count, sizeof(range), by_begin);
  int64_t next = 0, by_caller = 0;
  for (int i = 0; i < seen.count; ++i) {
    range r = seen.ranges[i];
    CHECK(r.begin == next && r.thread >= 0 && r.thread < THREADS);
    CHECK(r.end - r.begin >= (grain < work ? grain : work));
    by_caller += r.thread == 0 ? r.end - r.begin : 0;
    next = r.end;
  }
  CHECK(next == work && (work > grain || by_caller == work));
  return by_caller;
}

static void test_random_launches(oar_pool *pool) {
  for (int i = 0; i < 30000; ++i) {
    check_launch(pool, 1 + rand() % 300, 1 + rand() % 40, -1);
    if (i % 100 == 0) {
      oar_pool_rest(pool);
      /* About when the workers fall asleep. */
      usleep((unsigned)(rand() % 200));
    }
  }
}

static void test_huge_launches(oar_pool *pool) {
  const int64_t works[] = {(1 << 21) - 1, 1 << 21, (INT64_C(1) << 33) + 7, INT64_MAX};
  for (size_t i = 0; i < sizeof works / sizeof *works; ++i) {
    check_launch(pool, works[i], 1, -1);
    check_launch(pool, works[i], works[i] / 3, -1);
    check_launch(pool, works[i], INT64_MAX, -1);
  }
}

static void test_workers_take_over_from_a_slow_caller(oar_pool *pool) {
  CHECK(check_launch(pool, 4000, 10, 0) <= 500);
  check_launch(pool, 4000, 10, 1);
}

static void test_running_calls_divide_the_cores(oar_pool *pool) {
  oar_pool *others[THREADS - 1];
  for (int i = 0; i < THREADS - 1; ++i) {
    others[i] = oar_pool_create(THREADS, THREADS);
    check_launch(others[i], 1, 1, -1);
  }
  CHECK(check_launch(pool, 4000, 10, 0) == 4000);
  for (int i = 0; i < THREADS - 1; ++i)
    oar_pool_destroy(others[i]);
  CHECK(check_launch(pool, 4000, 10, 0) < 4000);
}

int main(void) {
  oar_pool *pool = oar_pool_create(THREADS, THREADS);
  test_random_launches(pool);
  test_huge_launches(pool);
  test_workers_take_over_from_a_slow_caller(pool);
  test_running_calls_divide_the_cores(pool);
  oar_pool_destroy(pool);
}
