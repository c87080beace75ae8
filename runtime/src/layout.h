/* Where a tensor's elements lie in memory. Except in oar_tensor_bytes, no tensor here is empty. */

#ifndef OAR_LAYOUT_H
#define OAR_LAYOUT_H

#include "oarlock.h"

/* The addresses [begin, end). */
typedef struct oar_extent {
  uintptr_t begin;
  uintptr_t end;
} oar_extent;

/* The least range that holds every element. Returns false if it leaves the address space. */
bool oar_tensor_extent(const oar_tensor *tensor, oar_extent *extent);

/* Dense, row-major and aligned to its elements, as kernels need it. */
bool oar_is_kernel_ready(const oar_tensor *tensor);

/* False only when no two elements can share a byte. */
bool oar_may_overlap_itself(const oar_tensor *tensor);

/* Whether two tensors share a byte in `window`. `marks` has room for a bit for each byte of it. */
bool oar_share_bytes(const oar_tensor *first, const oar_tensor *second, oar_extent window,
                     unsigned char *marks);

/* Copy the elements to and from dense, row-major memory. */
void oar_gather(const oar_tensor *tensor, void *dense);
void oar_scatter(const void *dense, const oar_tensor *tensor);

#endif
