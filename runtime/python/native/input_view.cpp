#include "input_view.h"

#include <string>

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

oar_dtype from_dlpack(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  static constexpr struct {
    Code code;
    uint8_t bits;
    oar_dtype dtype;
  } kDtypes[] = {
      {Code::Bool, 8, OAR_BOOL},
      {Code::UInt, 8, OAR_UINT8},
      {Code::Int, 8, OAR_INT8},
      {Code::UInt, 16, OAR_UINT16},
      {Code::Int, 16, OAR_INT16},
      {Code::UInt, 32, OAR_UINT32},
      {Code::Int, 32, OAR_INT32},
      {Code::UInt, 64, OAR_UINT64},
      {Code::Int, 64, OAR_INT64},
      {Code::Float, 16, OAR_FLOAT16},
      {Code::Bfloat, 16, OAR_BFLOAT16},
      {Code::Float, 32, OAR_FLOAT32},
      {Code::Float, 64, OAR_FLOAT64},
      {Code::Float8_E4M3FN, 8, OAR_FLOAT8_E4M3FN},
      {Code::Float8_E5M2, 8, OAR_FLOAT8_E5M2},
  };
  for (const auto &known : kDtypes)
    if (dtype == nb::dlpack::dtype{static_cast<uint8_t>(known.code), known.bits, 1})
      return known.dtype;
  return OAR_DTYPE_NONE;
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
  oar_tensor tensor{buffer_.buf, info.dtype, buffer_.ndim, {}, strides_};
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
  if (dlpack_.device_type() != nb::device::cpu::value)
    refuse(info, "is not in the CPU's memory");
  oar_tensor tensor{const_cast<void *>(dlpack_.data()),
                    from_dlpack(dlpack_.dtype()),
                    static_cast<int32_t>(dlpack_.ndim()),
                    {},
                    strides_};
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
