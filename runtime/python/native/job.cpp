#include "job.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <memory>
#include <string>

#include <nanobind/ndarray.h>

#include "refusal.h"

extern "C" {
#include "artifact.h"
#include "error.h"
#include "ranks/agreement.h"
#include "ranks/collective.h"
#include "ranks/waiting.h"
}

namespace nb = nanobind;

namespace oarlock {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;

constexpr char kAwaited[] = "the other ranks' shares of the state";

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

  // `move` runs once the ranks have agreed on its sizes, with the job still held.
  template <typename Move> void exchange(uint64_t fingerprint, Move move) const {
    oar_vote vote{};
    vote.topic = OAR_SHARING_A_NUMBER;
    vote.fingerprint = fingerprint;
    call_without_gil([&](oar_error *error) {
      OAR_TRY(oar_job_enter(job, timeout, error));
      oar_status status = oar_agree(job, &vote, error);
      if (status == OAR_OK)
        status = move(error);
      oar_job_exit(job);
      return status;
    });
  }

  nb::bytes gather(const nb::bytes &given) const {
    size_t size = given.size(), total = size * static_cast<size_t>(job->all.size);
    if (size > INT_MAX)
      throw Refusal("the ranks have too much to tell one another");
    // It is leaked on a failure, after which MPI may still use it.
    auto *buffer = new std::string(total + size, '\0');
    char *all = buffer->data();
    std::memcpy(all + total, given.data(), size);
    exchange(2 * size + 1, [&](oar_error *error) {
      return oar_gather_from_all(job, all + total, all, size, kAwaited, error);
    });
    return nb::bytes(std::unique_ptr<std::string>(buffer)->data(), total);
  }

  void broadcast(int32_t root, const Bytes &given) const {
    // As above.
    auto *data = new Bytes(given);
    exchange(2 * data->size() + 2, [&](oar_error *error) {
      for (size_t done = 0; done < data->size(); done += OAR_LARGEST_MESSAGE) {
        size_t size = std::min<size_t>(data->size() - done, OAR_LARGEST_MESSAGE);
        OAR_TRY(oar_broadcast(job, &job->all, root, data->data() + done, size, kAwaited, error));
      }
      return OAR_OK;
    });
    delete data;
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
      .def_prop_ro("size", [](const Job &self) { return self.job->all.size; })
      .def("share", &Job::share)
      .def("gather", &Job::gather)
      .def("broadcast", &Job::broadcast, nb::arg(), nb::arg().noconvert());
  module.def("count_ranks", &count_ranks);
  module.def("is_launched", &oar_is_launched);
  module.def("leave_to_first_rank",
             [](const nb::bytes &message) { return oar_leave_to_first_rank(message.c_str()); });
  module.attr("DEFAULT_TIMEOUT") = OAR_DEFAULT_TIMEOUT;
}

} // namespace oarlock
