#ifndef OAR_PYTHON_OUTPUT_ALLOCATOR_H
#define OAR_PYTHON_OUTPUT_ALLOCATOR_H

#include <memory>
#include <vector>

#include <nanobind/nanobind.h>

#include "oarlock.h"
#include "spare_blocks.h"

namespace oarlock {

// Makes the NumPy arrays that a call returns. Faulting in a large one can cost as much as computing
// it, so the memory of those that Python has let go of is kept for the next call. Needs the GIL.
class OutputAllocator {
public:
  OutputAllocator();

  // Sets each tensor's data, and returns the arrays that own it.
  nanobind::list allocate(std::vector<oar_tensor> &outputs,
                          const std::vector<nanobind::object> &dtypes);

private:
  nanobind::object lend(size_t bytes, void **data);

  nanobind::object ndarray_;
  // Arrays may outlive the allocator.
  std::shared_ptr<SpareBlocks> spares_;
};

} // namespace oarlock

#endif
