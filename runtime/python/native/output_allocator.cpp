#include "output_allocator.h"

#include <cstdlib>
#include <string>
#include <sys/mman.h>

#include <nanobind/ndarray.h>

#include "refusal.h"

namespace nb = nanobind;

namespace oarlock {
namespace {

// From here up, malloc hands out fresh pages.
constexpr size_t kLargeBytes = 128 << 10;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kCacheLine = 64;

Block new_block(size_t bytes) {
  void *data;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0)
    throw Refusal("out of memory: cannot allocate an output of " + std::to_string(bytes) +
                  " bytes");
  if (bytes >= kHugePage)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {std::shared_ptr<void>(data, std::free), bytes};
}

} // namespace

OutputAllocator::OutputAllocator()
    : ndarray_(nb::module_::import_("numpy").attr("ndarray")),
      spares_(std::make_shared<SpareBlocks>()) {}

nb::object OutputAllocator::lend(size_t bytes, void **data) {
  Block spare = spares_->take(bytes);
  auto *loan = new Loan(spare.data ? std::move(spare) : new_block(bytes), spares_);
  nb::capsule owner(loan, [](void *pointer) noexcept { delete static_cast<Loan *>(pointer); });
  *data = loan->block.data.get();
  return nb::ndarray<nb::numpy, uint8_t>(*data, {bytes}, owner).cast();
}

nb::list OutputAllocator::allocate(std::vector<oar_tensor> &outputs,
                                   const std::vector<nb::object> &dtypes) {
  nb::list arrays;
  size_t large_bytes = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    oar_tensor &tensor = outputs[i];
    tensor.on_device = false;
    nb::list shape;
    for (int32_t axis = 0; axis < tensor.rank; ++axis)
      shape.append(tensor.shape[axis]);
    size_t bytes = oar_tensor_bytes(&tensor);
    if (bytes >= kLargeBytes) {
      arrays.append(ndarray_(shape, dtypes[i], lend(bytes, &tensor.data)));
      large_bytes += bytes;
      continue;
    }
    nb::object array = ndarray_(shape, dtypes[i]);
    Py_buffer buffer;
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_WRITABLE) != 0)
      throw nb::python_error();
    tensor.data = buffer.buf;
    PyBuffer_Release(&buffer);
    arrays.append(array);
  }
  spares_->keep_at_most(large_bytes + large_bytes / 4);
  return arrays;
}

} // namespace oarlock
