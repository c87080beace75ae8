#ifndef OAR_PYTHON_GPU_OUTPUTS_H
#define OAR_PYTHON_GPU_OUTPUTS_H

#include <vector>

#include <nanobind/nanobind.h>

#include "oarlock.h"
#include "spare_blocks.h"

namespace oarlock {

// Makes the DLPack tensors that a call returns when it has inputs on a GPU. Needs the GIL.
class GpuOutputs {
public:
  // For the device "cuda:index".
  explicit GpuOutputs(int32_t index);

  // Sets each tensor's data, and returns the objects that own it.
  nanobind::list allocate(std::vector<oar_tensor> &outputs,
                          const std::vector<nanobind::object> &dtypes);

  static void bind_tensor_class(nanobind::module_ &module);

private:
  class Gpu;

  Block obtain(size_t bytes);

  int32_t index_;
  // Opened apart from the model's, since outputs may outlive the model.
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<SpareBlocks> spares_;
};

} // namespace oarlock

#endif
