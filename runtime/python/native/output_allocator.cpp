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

struct Free {
  void operator()(void *data) const { std::free(data); }
};

struct Block {
  std::unique_ptr<void, Free> data;
  size_t capacity;
};

Block new_block(size_t bytes) {
  void *data;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0)
    throw Refusal("out of memory: cannot allocate an output of " + std::to_string(bytes) +
                  " bytes");
  if (bytes >= kHugePage)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {std::unique_ptr<void, Free>(data), bytes};
}

} // namespace

class OutputAllocator::Spares {
public:
  // The most bytes to keep.
  size_t budget = 0;

  Block take(size_t bytes) {
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block)
      if (bytes <= block->capacity && block->capacity <= bytes + bytes / 4) {
        Block taken = std::move(*block);
        blocks_.erase(block);
        held_ -= taken.capacity;
        return taken;
      }
    return new_block(bytes);
  }

  void keep(Block block) {
    held_ += block.capacity;
    blocks_.push_back(std::move(block));
    trim();
  }

  void trim() {
    while (held_ > budget) {
      held_ -= blocks_.front().capacity;
      blocks_.erase(blocks_.begin());
    }
  }

private:
  // The oldest first.
  std::vector<Block> blocks_;
  size_t held_ = 0;
};

struct OutputAllocator::Loan {
  Block block;
  std::weak_ptr<Spares> lender;
};

OutputAllocator::OutputAllocator()
    : ndarray_(nb::module_::import_("numpy").attr("ndarray")), spares_(std::make_shared<Spares>()) {
}

nb::object OutputAllocator::lend(size_t bytes, void **data) {
  auto *loan = new Loan{spares_->take(bytes), spares_};
  nb::capsule owner(loan, [](void *pointer) noexcept {
    std::unique_ptr<Loan> ended(static_cast<Loan *>(pointer));
    if (auto lender = ended->lender.lock())
      lender->keep(std::move(ended->block));
  });
  *data = loan->block.data.get();
  return nb::ndarray<nb::numpy, uint8_t>(*data, {bytes}, owner).cast();
}

nb::list OutputAllocator::allocate(std::vector<oar_tensor> &outputs,
                                   const std::vector<nb::object> &dtypes) {
  nb::list arrays;
  size_t large_bytes = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    oar_tensor &tensor = outputs[i];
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
  spares_->budget = large_bytes + large_bytes / 4;
  spares_->trim();
  return arrays;
}

} // namespace oarlock
