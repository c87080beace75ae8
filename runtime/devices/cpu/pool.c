/* A launch deals the items out as one contiguous share for each thread. A thread takes pieces from
 * the front of its own share, then from the back of the others'.
 *
 * A share is one atomic word that holds all that is needed to claim a piece of it. A thread reads
 * the launch only once it has claimed a piece, and the launch lasts until every piece is done. So
 * a late worker can do no harm, and nobody waits for one. */

#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clock.h"

/* Two cache lines, since processors fetch them in pairs. */
#define APART alignas(128)

enum {
  /* An idle worker lets other runnable threads have its core after this long, */
  WORKER_YIELD_NS = 50 * 1000,
  /* sleeps after this long between calls, */
  WORKER_LINGER_NS = 100 * 1000,
  /* and after this long within one. */
  WORKER_PATIENCE_NS = 5 * 1000 * 1000,
  /* A worker this late has probably lost its core, so the caller sleeps and frees its own. */
  CALLER_PATIENCE_NS = 500 * 1000,
  SPINS_PER_CLOCK_READ = 32,
};

/* A share counts in units of one or more items, so that its three fields fit in a word. */
enum { FIELD_BITS = 21, MAX_UNITS = (1 << FIELD_BITS) - 1 };

typedef struct share {
  uint32_t front;
  uint32_t back;
  uint32_t grain;
} share;

typedef struct member {
  APART _Atomic uint64_t share;
  atomic_uint asleep;
  int index;
  oar_pool *pool;
  pthread_t thread;
} member;

struct oar_pool {
  /* The launch. */
  APART oar_pool_task *task;
  void *job;
  int64_t work;
  int64_t items_per_unit;
  uint32_t units;
  int sharers;

  APART atomic_uint units_left;
  atomic_uint caller_asleep;

  /* The members below this index can expect more work soon. */
  APART atomic_int wanted;
  atomic_bool stopping;

  /* The caller's own. */
  APART int threads;
  int cores;
  int started;
  unsigned generation;
  bool in_call;

  /* The caller, then the workers. */
  member members[];
};

/* The calls now running in this process, which divide the cores among them. */
static atomic_int running_calls;

/* Counts forks: a child inherits the pools, but not their threads. */
static atomic_uint process_generation;

static void after_fork_in_child(void) {
  atomic_store(&running_calls, 0);
  atomic_fetch_add(&process_generation, 1);
}

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, after_fork_in_child); }

static void sleep_while_equal(atomic_uint *word, unsigned value) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static void wake_if_asleep(atomic_uint *asleep) {
  if (atomic_load(asleep) && atomic_exchange(asleep, 0))
    syscall(SYS_futex, asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
}

/* An empty share is the word 0. */
static uint64_t pack(share s) {
  if (s.front == s.back)
    return 0;
  return s.front | (uint64_t)s.back << FIELD_BITS | (uint64_t)s.grain << 2 * FIELD_BITS;
}

static share unpack(uint64_t word) {
  return (share){word & MAX_UNITS, word >> FIELD_BITS & MAX_UNITS,
                 (uint32_t)(word >> 2 * FIELD_BITS)};
}

/* Takes half of what is left: few pieces, and small ones at the end, where balance is decided. */
static bool claim(member *owner, bool from_front, uint32_t *begin, uint32_t *end) {
  uint64_t word = atomic_load_explicit(&owner->share, memory_order_relaxed);
  while (word != 0) {
    share rest = unpack(word);
    uint32_t left = rest.back - rest.front;
    uint32_t taken = left / 2 >= rest.grain ? left / 2 : left;
    *begin = from_front ? rest.front : rest.back - taken;
    *end = *begin + taken;
    if (from_front)
      rest.front = *end;
    else
      rest.back = *begin;
    if (atomic_compare_exchange_weak_explicit(&owner->share, &word, pack(rest),
                                              memory_order_acquire, memory_order_relaxed))
      return true;
  }
  return false;
}

/* Runs pieces of a share until it is empty, and returns how many units they had. */
static uint32_t drain(oar_pool *pool, int owner, int thread) {
  uint32_t done = 0;
  for (uint32_t begin, end; claim(&pool->members[owner], owner == thread, &begin, &end);) {
    int64_t last = end == pool->units ? pool->work : end * pool->items_per_unit;
    pool->task(pool->job, begin * pool->items_per_unit, last, thread);
    done += end - begin;
  }
  return done;
}

static void take_part(oar_pool *pool, int thread) {
  uint32_t done = drain(pool, thread, thread);
  /* A worker that holds no piece may not read the launch. */
  if (done == 0 && thread != 0)
    return;
  for (int step = 1; step < pool->sharers; ++step)
    done += drain(pool, (thread + step) % pool->sharers, thread);
  if (done > 0 && atomic_fetch_sub(&pool->units_left, done) == done)
    wake_if_asleep(&pool->caller_asleep);
}

static bool is_called(member *self) {
  return atomic_load(&self->share) != 0 || atomic_load(&self->pool->stopping);
}

static void wait_until_called(member *self) {
  int64_t idle_since = oar_cpu_nanoseconds();
  for (unsigned spins = 1; !is_called(self); ++spins) {
    relax();
    if (spins % SPINS_PER_CLOCK_READ != 0)
      continue;
    int64_t idle = oar_cpu_nanoseconds() - idle_since;
    bool wanted = self->index < atomic_load_explicit(&self->pool->wanted, memory_order_relaxed);
    if (idle > (wanted ? WORKER_PATIENCE_NS : WORKER_LINGER_NS)) {
      atomic_store(&self->asleep, 1);
      if (!is_called(self))
        sleep_while_equal(&self->asleep, 1);
      atomic_store(&self->asleep, 0);
      /* Even if its share is gone by now, the next launch is near. */
      idle_since = oar_cpu_nanoseconds();
    } else if (idle > WORKER_YIELD_NS) {
      sched_yield();
    }
  }
}

static void *work_until_stopped(void *argument) {
  member *self = argument;
  for (wait_until_called(self); !atomic_load(&self->pool->stopping); wait_until_called(self))
    take_part(self->pool, self->index);
  return NULL;
}

static void wait_until_done(oar_pool *pool) {
  int64_t waiting_since = 0;
  for (unsigned spins = 1; atomic_load(&pool->units_left) != 0; ++spins) {
    relax();
    if (spins % SPINS_PER_CLOCK_READ != 0)
      continue;
    int64_t now = oar_cpu_nanoseconds();
    waiting_since = waiting_since ? waiting_since : now;
    if (now - waiting_since > CALLER_PATIENCE_NS) {
      atomic_store(&pool->caller_asleep, 1);
      if (atomic_load(&pool->units_left) != 0)
        sleep_while_equal(&pool->caller_asleep, 1);
      atomic_store(&pool->caller_asleep, 0);
    }
  }
}

/* If the system refuses a thread, the pool makes do with those that it has. */
static void start_workers(oar_pool *pool, int count) {
  /* The application's signals are not for workers, except those that a fault raises. */
  sigset_t blocked, previous;
  sigfillset(&blocked);
  static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF};
  for (size_t i = 0; i < sizeof FAULTS / sizeof *FAULTS; ++i)
    sigdelset(&blocked, FAULTS[i]);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  for (; pool->started < count; ++pool->started) {
    member *worker = &pool->members[pool->started];
    *worker = (member){.index = pool->started, .pool = pool};
    if (pthread_create(&worker->thread, NULL, work_until_stopped, worker) != 0) {
      pool->threads = pool->started;
      break;
    }
    pthread_setname_np(worker->thread, "oarlock");
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void forget_workers_after_fork(oar_pool *pool) {
  unsigned generation = atomic_load_explicit(&process_generation, memory_order_relaxed);
  if (pool->generation != generation) {
    pool->generation = generation;
    pool->started = 1;
    pool->in_call = false;
  }
}

oar_pool *oar_pool_create(int threads, int cores) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_for_forks);
  size_t size = sizeof(oar_pool) + (size_t)threads * sizeof(member);
  oar_pool *pool = aligned_alloc(alignof(oar_pool), size);
  if (!pool)
    return NULL;
  memset(pool, 0, size);
  pool->threads = threads;
  pool->cores = cores > threads ? cores : threads;
  pool->started = 1;
  pool->generation = atomic_load(&process_generation);
  return pool;
}

void oar_pool_destroy(oar_pool *pool) {
  forget_workers_after_fork(pool);
  oar_pool_rest(pool);
  atomic_store(&pool->stopping, true);
  for (int i = 1; i < pool->started; ++i)
    wake_if_asleep(&pool->members[i].asleep);
  for (int i = 1; i < pool->started; ++i)
    pthread_join(pool->members[i].thread, NULL);
  free(pool);
}

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

/* Counts this call as running, and returns how many threads are its due. */
static int fair_thread_count(oar_pool *pool) {
  if (!pool->in_call) {
    forget_workers_after_fork(pool);
    pool->in_call = true;
    atomic_fetch_add(&running_calls, 1);
  }
  int calls = atomic_load_explicit(&running_calls, memory_order_relaxed);
  int due = (int)lesser(pool->threads, pool->cores / calls);
  if (atomic_load_explicit(&pool->wanted, memory_order_relaxed) != due)
    atomic_store_explicit(&pool->wanted, due, memory_order_relaxed);
  return due;
}

void oar_pool_run(oar_pool *pool, oar_pool_task *task, void *job, int64_t work, int64_t grain) {
  int64_t items_per_unit = (work - 1) / MAX_UNITS + 1;
  int64_t units = work / items_per_unit;
  int64_t grain_units = (grain - 1) / items_per_unit + 1;
  int sharers = (int)lesser(fair_thread_count(pool), units / grain_units);
  if (sharers > pool->started) {
    start_workers(pool, sharers);
    sharers = pool->started;
  }
  if (sharers <= 1) {
    task(job, 0, work, 0);
    return;
  }

  pool->task = task;
  pool->job = job;
  pool->work = work;
  pool->items_per_unit = items_per_unit;
  pool->units = (uint32_t)units;
  pool->sharers = sharers;
  atomic_store_explicit(&pool->units_left, pool->units, memory_order_relaxed);
  for (int i = 0; i < sharers; ++i) {
    share dealt = {(uint32_t)(units * i / sharers), (uint32_t)(units * (i + 1) / sharers),
                   (uint32_t)grain_units};
    atomic_store_explicit(&pool->members[i].share, pack(dealt), memory_order_release);
  }
  /* A worker that is falling asleep either sees its share, or is seen to be asleep. */
  atomic_thread_fence(memory_order_seq_cst);
  for (int i = 1; i < sharers; ++i)
    wake_if_asleep(&pool->members[i].asleep);
  take_part(pool, 0);
  wait_until_done(pool);
}

void oar_pool_rest(oar_pool *pool) {
  if (!pool->in_call)
    return;
  pool->in_call = false;
  atomic_fetch_sub(&running_calls, 1);
  atomic_store_explicit(&pool->wanted, 0, memory_order_relaxed);
}
