/* Counts the runtime's allocations, and fails a chosen one. */

#ifndef OAR_TESTS_ALLOCATIONS_H
#define OAR_TESTS_ALLOCATIONS_H

#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>

/* The linker sends the runtime's allocations through these. */
static atomic_int allocations;
static int failing_allocation = -1;

#define COUNT_CALLS(type, name, failure, parameters, arguments)                                    \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters {                                                                  \
    return allocations++ == failing_allocation ? failure : __real_##name arguments;                \
  }

COUNT_CALLS(void *, malloc, NULL, (size_t size), (size))
COUNT_CALLS(void *, calloc, NULL, (size_t count, size_t size), (count, size))
COUNT_CALLS(void *, aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
COUNT_CALLS(int, posix_memalign, 1, (void **to, size_t alignment, size_t size),
            (to, alignment, size))
COUNT_CALLS(void *, mmap, MAP_FAILED, (void *at, size_t size, int mode, int flags, int fd, off_t o),
            (at, size, mode, flags, fd, o))

#endif
