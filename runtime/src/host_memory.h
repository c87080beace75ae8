#ifndef OAR_HOST_MEMORY_H
#define OAR_HOST_MEMORY_H

#include <stddef.h>

/* What this process can still take without swapping: the least of what `meminfo` calls available,
 * and of what each of its cgroups has left. Cached files count as free. */
size_t oar_free_host_memory(const char *meminfo, const char *membership, const char *mount);

#endif
