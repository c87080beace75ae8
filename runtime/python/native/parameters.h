#ifndef OAR_PYTHON_PARAMETERS_H
#define OAR_PYTHON_PARAMETERS_H

#include <memory>
#include <optional>
#include <vector>

#include <nanobind/nanobind.h>

extern "C" {
#include "plan.h"
}

namespace oarlock {

// The sections of a training step that hold its frozen parameters as the source model has them.
inline constexpr char kFrozenPrefix[] = "frozen/";

// Binds a checkpoint for the compiler, by the rules of loading. `table` is the first part of a
// section "binding". Each parameter gives a bytearray, or None if it is optional and left out.
nanobind::list read_parameters(const nanobind::bytes &table, const nanobind::bytes &path);

// Validates an artifact for any target, and does not load its code.
std::shared_ptr<const oar_plan> open_plan(const nanobind::bytes &path);

// A model's parameters, with the values that they had at load and in the source's layout.
class SourceParameters {
public:
  // `path` is the checkpoint that the model was bound to. Its files stay open.
  SourceParameters(std::shared_ptr<const oar_plan> plan,
                   const std::optional<nanobind::bytes> &path);
  SourceParameters(const SourceParameters &) = delete;
  SourceParameters &operator=(const SourceParameters &) = delete;

  // Each one's name, dtype, shape and preferred form.
  nanobind::list describe() const;
  nanobind::object read(size_t index) const;

private:
  const oar_region *find_in_artifact(const oar_parameter &parameter) const;
  void require_unchanged(const oar_stored_tensor &tensor) const;

  std::shared_ptr<const oar_plan> plan_;
  struct OpenCheckpoint : oar_checkpoint {
    ~OpenCheckpoint() { oar_checkpoint_close(this); }
  } checkpoint_{};
  // For each of the checkpoint's tensors, when its file was last written.
  std::vector<int64_t> written_at_;
};

} // namespace oarlock

#endif
