#include "input_view.h"

#include <string>

#include "dlpack_dtypes.h"
#include "refusal.h"

namespace nb = nanobind;

namespace oarlock {
namespace {

[[noreturn]] void refuse(const oar_tensor_info &info, const std::string &problem) {
  throw Refusal("input '" + std::string(info.name) + "' " + problem);
}

[[noreturn]] void refuse_read_only(const oar_tensor_info &info) {
  refuse(info, "is read-only, but the model writes to it; pass a copy");
}

} // namespace

InputView::~InputView() { PyBuffer_Release(&buffer_); }

oar_tensor InputView::open(nb::handle array, const oar_tensor_info &info, nb::handle dtype) {
  return PyCapsule_CheckExact(array.ptr()) ? open_dlpack(array, info)
                                           : open_numpy(array, info, dtype);
}

// NumPy's DLPack export refuses ml_dtypes, and strides that are not whole elements. Its buffer
// export takes both, as long as nobody asks for a format string.
oar_tensor InputView::open_numpy(nb::handle array, const oar_tensor_info &info, nb::handle dtype) {
  nb::object given = array.attr("dtype");
  if (!given.is(dtype) && !given.equal(dtype))
    refuse(info, "has dtype " + std::string(nb::str(given).c_str()) + ", but must have dtype " +
                     oar_dtype_name(info.dtype));
  if (PyObject_GetBuffer(array.ptr(), &buffer_, PyBUF_STRIDES) != 0)
    throw nb::python_error();
  if (info.written && buffer_.readonly)
    refuse_read_only(info);
  oar_tensor tensor{buffer_.buf, info.dtype, buffer_.ndim, {}, strides_, false};
  for (int axis = 0; axis < tensor.rank && axis < OAR_MAX_RANK; ++axis) {
    tensor.shape[axis] = buffer_.shape[axis];
    strides_[axis] = buffer_.strides[axis];
  }
  return tensor;
}

oar_tensor InputView::open_dlpack(nb::handle capsule, const oar_tensor_info &info) {
  nb::ndarray<> writable;
  if (nb::try_cast(capsule, writable, false))
    dlpack_ = nb::ndarray<nb::ro>(writable);
  else if (!nb::try_cast(capsule, dlpack_, false))
    refuse(info, "is not a valid DLPack tensor");
  else if (info.written)
    refuse_read_only(info);
  int device = dlpack_.device_type();
  bool on_gpu = device == nb::device::cuda::value || device == nb::device::cuda_managed::value;
  if (!on_gpu && device != nb::device::cpu::value && device != nb::device::cuda_host::value)
    refuse(info, "is neither in the CPU's memory nor on a CUDA GPU");
  oar_tensor tensor{const_cast<void *>(dlpack_.data()),
                    dlpack_.dtype() == to_dlpack(info.dtype) ? info.dtype
                                                             : from_dlpack(dlpack_.dtype()),
                    static_cast<int32_t>(dlpack_.ndim()),
                    {},
                    strides_,
                    on_gpu};
  if (tensor.dtype == OAR_DTYPE_NONE)
    refuse(info, std::string("has an unsupported dtype, but must have dtype ") +
                     oar_dtype_name(info.dtype));
  for (int axis = 0; axis < tensor.rank && axis < OAR_MAX_RANK; ++axis) {
    tensor.shape[axis] = static_cast<int64_t>(dlpack_.shape(axis));
    strides_[axis] = dlpack_.stride(axis) * static_cast<int64_t>(dlpack_.itemsize());
  }
  return tensor;
}

} // namespace oarlock
