#include "job.h"

#include <memory>
#include <string>

#include "refusal.h"

extern "C" {
#include "artifact.h"
#include "error.h"
#include "ranks/agreement.h"
}

namespace nb = nanobind;

namespace oarlock {
namespace {

struct Job {
  explicit Job(double timeout) : timeout(timeout) {
    call_without_gil([&](oar_error *error) { return oar_job_join(timeout, &job, error); });
    if (!job)
      throw Refusal("this process is in no MPI job");
  }

  oar_status agree(oar_vote &vote, oar_error *error) const {
    OAR_TRY(oar_job_enter(job, timeout, error));
    oar_status status = oar_agree(job, &vote, error);
    oar_job_exit(job);
    return status;
  }

  void withdraw(const nb::bytes &message) const {
    oar_error error;
    oar_vote vote{};
    vote.topic = OAR_STARTING_A_CALL;
    vote.status = oar_fail(&error, OAR_INVALID_ARGUMENT, "%s", message.c_str());
    nb::gil_scoped_release released;
    agree(vote, &error);
  }

  uint64_t share(uint64_t number) const {
    oar_vote vote{};
    vote.topic = OAR_SHARING_A_NUMBER;
    vote.number = number;
    call_without_gil([&](oar_error *error) { return agree(vote, error); });
    return vote.number;
  }

  oar_job *job = nullptr;
  double timeout;
};

int32_t count_ranks(const nb::bytes &path) {
  oar_artifact artifact{};
  std::unique_ptr<oar_artifact, decltype(&oar_artifact_close)> closer(&artifact,
                                                                      oar_artifact_close);
  if (oar_error error; oar_artifact_open(path.c_str(), &artifact, &error) != OAR_OK)
    throw Refusal("cannot load " + std::string(path.c_str()) + ": " + error.message);
  return oar_rank_count(&artifact.mesh);
}

} // namespace

void bind_job(nb::module_ &module) {
  nb::class_<Job>(module, "Job")
      .def(nb::init<double>())
      .def_prop_ro("rank", [](const Job &self) { return self.job->all.position; })
      .def_prop_ro("agreements", [](const Job &self) { return self.job->agreements; })
      .def("withdraw", &Job::withdraw)
      .def("share", &Job::share);
  module.def("count_ranks", &count_ranks);
  module.def("is_launched", &oar_is_launched);
  module.def("leave_to_first_rank",
             [](const nb::bytes &message) { return oar_leave_to_first_rank(message.c_str()); });
  module.attr("DEFAULT_TIMEOUT") = OAR_DEFAULT_TIMEOUT;
}

} // namespace oarlock
