/* The threads that help one caller with its launches. Only that caller uses these functions. */

#ifndef OAR_CPU_POOL_H
#define OAR_CPU_POOL_H

#include <stdint.h>

typedef struct oar_pool oar_pool;

/* Runs the items [begin, end). `thread` is 0 on the caller, and below the pool's `threads`. */
typedef void oar_pool_task(void *job, int64_t begin, int64_t end, int thread);

/* `threads` counts the caller. Workers start when first needed. Returns NULL without memory. */
oar_pool *oar_pool_create(int threads, int cores);

void oar_pool_destroy(oar_pool *pool);

/* Runs each of the items [0, work) once, in ranges of at least `grain`, and waits for them all.
 * The workers then spin in wait for the next launch, until oar_pool_rest. */
void oar_pool_run(oar_pool *pool, oar_pool_task *task, void *job, int64_t work, int64_t grain);

void oar_pool_rest(oar_pool *pool);

#endif
