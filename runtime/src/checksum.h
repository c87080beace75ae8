#ifndef OAR_CHECKSUM_H
#define OAR_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* XXH64 with the seed 0. */
uint64_t oar_checksum(const void *data, size_t size);

#endif
