#ifndef OAR_PYTHON_INPUT_VIEW_H
#define OAR_PYTHON_INPUT_VIEW_H

#include <nanobind/ndarray.h>

#include "oarlock.h"

namespace oarlock {

// Keeps a Python array's memory in place for the length of a call.
class InputView {
public:
  InputView() = default;
  InputView(const InputView &) = delete;
  InputView &operator=(const InputView &) = delete;
  ~InputView();

  // `array` is a NumPy array or a DLPack capsule, and `dtype` the NumPy dtype that it must have.
  // The tensor is valid while this view lives.
  oar_tensor open(nanobind::handle array, const oar_tensor_info &info, nanobind::handle dtype);

private:
  oar_tensor open_numpy(nanobind::handle array, const oar_tensor_info &info,
                        nanobind::handle dtype);
  oar_tensor open_dlpack(nanobind::handle capsule, const oar_tensor_info &info);

  Py_buffer buffer_{};
  nanobind::ndarray<nanobind::ro> dlpack_;
  int64_t strides_[OAR_MAX_RANK];
};

} // namespace oarlock

#endif
