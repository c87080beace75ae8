// The MPI job of this process, for what Python does around the calls of a sharded model.

#ifndef OAR_PYTHON_JOB_H
#define OAR_PYTHON_JOB_H

#include <nanobind/nanobind.h>

namespace oarlock {

void bind_job(nanobind::module_ &module);

} // namespace oarlock

#endif
