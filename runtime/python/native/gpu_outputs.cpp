#include "gpu_outputs.h"

#include <algorithm>
#include <optional>
#include <string>

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include "dlpack_dtypes.h"
#include "refusal.h"

extern "C" {
#include "driver.h"
}

namespace nb = nanobind;
using namespace nb::literals;

namespace oarlock {
namespace {

// Allocating on a GPU is slow and freeing waits for it, so even small blocks are worth keeping.
constexpr size_t kLeastBudget = 64 << 20;

// One of four sizes in each doubling, so that calls of similar sizes share blocks.
size_t size_class(size_t bytes) {
  size_t step = 512;
  while (step < bytes / 8)
    step *= 2;
  return (bytes + step - 1) / step * step;
}

struct GpuTensor {
  nb::tuple shape() const {
    nb::list sizes;
    for (int32_t axis = 0; axis < tensor.rank; ++axis)
      sizes.append(tensor.shape[axis]);
    return nb::tuple(sizes);
  }

  nb::tuple device() const { return nb::make_tuple(nb::device::cuda::value, index); }

  nb::str describe() const {
    return nb::str("<{} tensor of shape {} on cuda:{}>").format(dtype, shape(), index);
  }

  // The call has finished, so the data is ready on every stream.
  nb::object share(std::optional<intptr_t> stream, nb::handle max_version, nb::handle dl_device,
                   nb::handle copy) {
    // A later call waits only for the legacy default stream before it reuses a block. One that
    // another stream may still be reading is freed instead, which waits for them all.
    if (stream.value_or(1) != 1)
      loan.lender.reset();
    std::vector<size_t> sizes(tensor.shape, tensor.shape + tensor.rank);
    nb::ndarray<nb::array_api> view(tensor.data, sizes.size(), sizes.data(), nb::find(this),
                                    nullptr, to_dlpack(tensor.dtype), nb::device::cuda::value,
                                    index);
    return view.cast().attr("__dlpack__")("max_version"_a = max_version, "dl_device"_a = dl_device,
                                          "copy"_a = copy);
  }

  Loan loan;
  oar_tensor tensor;
  nb::object dtype;
  int32_t index;
};

} // namespace

class GpuOutputs::Gpu {
public:
  ~Gpu() { oar_driver_close(&driver); }

  oar_driver driver{};
};

GpuOutputs::GpuOutputs(int32_t index)
    : index_(index), gpu_(std::make_shared<Gpu>()), spares_(std::make_shared<SpareBlocks>()) {
  std::string name = "cuda:" + std::to_string(index);
  if (oar_error error; oar_driver_open(name.c_str(), "cuda", 0, 0, &gpu_->driver, &error) != OAR_OK)
    throw Refusal(error.message);
}

Block GpuOutputs::obtain(size_t bytes) {
  size_t capacity = size_class(bytes);
  if (Block spare = spares_->take(capacity); spare.data)
    return spare;
  oar_block block{};
  if (oar_reserve_on_device(&gpu_->driver, &block, capacity, nullptr) != OAR_OK) {
    spares_->keep_at_most(0);
    capacity = bytes;
    if (oar_error error; oar_reserve_on_device(&gpu_->driver, &block, bytes, &error) != OAR_OK)
      throw Refusal(error.message);
  }
  auto release = [gpu = gpu_, block](void *) mutable {
    oar_release_on_device(&gpu->driver, &block);
  };
  return {std::shared_ptr<void>(block.memory, release), capacity};
}

nb::list GpuOutputs::allocate(std::vector<oar_tensor> &outputs,
                              const std::vector<nb::object> &dtypes) {
  nb::list tensors;
  size_t total = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    size_t bytes = oar_tensor_bytes(&outputs[i]);
    Loan loan(bytes > 0 ? obtain(bytes) : Block{}, spares_);
    total += loan.block.capacity;
    outputs[i].data = loan.block.data.get();
    outputs[i].on_device = true;
    tensors.append(GpuTensor{std::move(loan), outputs[i], dtypes[i], index_});
  }
  spares_->keep_at_most(std::max(kLeastBudget, total + total / 4));
  return tensors;
}

void GpuOutputs::bind_tensor_class(nb::module_ &module) {
  nb::class_<GpuTensor>(module, "GpuTensor",
                        "An output on a GPU. Pass it to a model, or to a library's from_dlpack.")
      .def_prop_ro("shape", &GpuTensor::shape)
      .def_ro("dtype", &GpuTensor::dtype)
      .def("__repr__", &GpuTensor::describe)
      .def("__dlpack_device__", &GpuTensor::device)
      .def("__dlpack__", &GpuTensor::share, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      // Otherwise NumPy would wrap it in an array of one object.
      .def("__array__", [](const GpuTensor &, const nb::args &, const nb::kwargs &) {
        throw Refusal("the tensor is on a GPU; use torch.from_dlpack or cupy.from_dlpack");
      });
}

} // namespace oarlock
