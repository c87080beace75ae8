// A stand-in for libnccl.so.2, on the stand-in for the driver. Its messages are files, in a folder
// that the unique id names. It refuses what NCCL's documentation forbids, and a call whose peers
// make another.

#include "check_nccl_declarations.cpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

extern "C" CUresult stand_in_enqueue(CUstream stream, bool (*attempt)(void *), void *work);
extern "C" CUresult stand_in_check_memory(const void *address, size_t size, int *gpu);

struct ncclComm {
  std::string folder;
  int size, rank, gpu;
  bool is_live = true;
  int unfinished = 0;
  // Messages so far, by peer.
  std::map<int, int> sent, received;
};

namespace {

struct Message {
  std::string path;
  char *address;
  size_t size;
};

struct Work {
  ncclComm *comm = nullptr;
  CUstream stream = nullptr;
  // What the peers must be doing too.
  std::string signature;
  std::vector<Message> sends, receives;
  // Given the bytes of all the receives. If it is empty, each goes to its address.
  std::function<void(std::string &)> finish;
};

std::string report;
Work *group;
bool is_failing;

ncclResult_t violate(const std::string &rule) {
  report += "violation: " + rule + "\n";
  return ncclInvalidUsage;
}

bool is_usable(ncclComm *comm, const void *address, size_t size) {
  int gpu = -1;
  return comm->is_live && stand_in_check_memory(address, size, &gpu) == CUDA_SUCCESS &&
         gpu == comm->gpu;
}

void post(const std::string &path, const std::string &bytes) {
  FILE *file = std::fopen((path + ".draft").c_str(), "wb");
  std::fwrite(bytes.data(), 1, bytes.size(), file);
  std::fclose(file);
  std::rename((path + ".draft").c_str(), path.c_str());
}

std::string collect(const std::string &path) {
  std::string bytes;
  FILE *file = std::fopen(path.c_str(), "rb");
  char chunk[1 << 14];
  while (size_t count = std::fread(chunk, 1, sizeof chunk, file))
    bytes.append(chunk, count);
  std::fclose(file);
  std::remove(path.c_str());
  return bytes;
}

bool attempt(void *pointer) {
  Work &work = *static_cast<Work *>(pointer);
  if (!work.comm->is_live)
    return true;
  for (const Message &send : work.sends)
    post(send.path, work.signature + std::string(send.address, send.size));
  work.sends.clear();
  for (const Message &receive : work.receives)
    if (access(receive.path.c_str(), F_OK) != 0)
      return false;
  std::string all;
  for (const Message &receive : work.receives) {
    std::string bytes = collect(receive.path);
    if (bytes.rfind(work.signature, 0) != 0 || bytes.size() != work.signature.size() + receive.size)
      violate("a peer's call does not match " + work.signature);
    else if (receive.address)
      bytes.copy(receive.address, receive.size, work.signature.size());
    all += bytes.erase(0, work.signature.size());
  }
  if (work.finish)
    work.finish(all);
  --work.comm->unfinished;
  delete &work;
  return true;
}

void add(Work &work, bool is_send, int peer, const void *address, size_t size) {
  ncclComm &comm = *work.comm;
  int from = is_send ? comm.rank : peer, to = is_send ? peer : comm.rank;
  int number = (is_send ? comm.sent : comm.received)[peer]++;
  std::string path = comm.folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" +
                     std::to_string(number);
  (is_send ? work.sends : work.receives).push_back({path, (char *)address, size});
}

ncclResult_t enqueue(Work *work) {
  report += work->signature + " on GPU " + std::to_string(work->comm->gpu) + "\n";
  ++work->comm->unfinished;
  return stand_in_enqueue(work->stream, attempt, work) ? ncclUnhandledCudaError : ncclSuccess;
}

// As NCCL's may, a maximum or a minimum drops a NaN.
template <typename T, typename Wide = T>
void fold(ncclRedOp_t op, const char *terms, size_t count, int members, void *result) {
  for (size_t i = 0; i < count; ++i) {
    Wide a = Wide(reinterpret_cast<const T *>(terms)[i]);
    for (int member = 1; member < members; ++member) {
      Wide b = Wide(reinterpret_cast<const T *>(terms)[member * count + i]);
      bool takes_b = a != a || (op == ncclMax ? b > a : b < a);
      a = op == ncclSum ? a + b : op == ncclProd ? a * b : takes_b ? b : a;
    }
    static_cast<T *>(result)[i] = T(a);
  }
}

struct Type {
  size_t size;
  void (*fold)(ncclRedOp_t, const char *, size_t, int, void *);
};

const std::map<ncclDataType_t, Type> kTypes = {
    {ncclInt8, {1, fold<int8_t>}},           {ncclUint8, {1, fold<uint8_t>}},
    {ncclInt32, {4, fold<int32_t>}},         {ncclUint32, {4, fold<uint32_t>}},
    {ncclInt64, {8, fold<int64_t>}},         {ncclUint64, {8, fold<uint64_t>}},
    {ncclFloat16, {2, fold<__half, float>}}, {ncclBfloat16, {2, fold<__nv_bfloat16, float>}},
    {ncclFloat32, {4, fold<float>}},         {ncclFloat64, {8, fold<double>}}};

ncclResult_t reduce(const std::string &name, bool scatters, const void *source, void *destination,
                    size_t count, ncclDataType_t dtype, ncclRedOp_t op, ncclComm *comm,
                    CUstream stream) {
  if (is_failing)
    return ncclUnhandledCudaError;
  Type type = kTypes.at(dtype);
  size_t block = count * type.size;
  if (!is_usable(comm, source, scatters ? block * comm->size : block) ||
      !is_usable(comm, destination, block))
    return violate(name + " has a wrong communicator, context or buffer");
  Work *work = new Work{comm, stream, name + " " + std::to_string(dtype) + " " + std::to_string(op),
                        {},   {},     {}};
  for (int peer = 0; peer < comm->size; ++peer) {
    add(*work, true, peer, (const char *)source + (scatters ? peer * block : 0), block);
    add(*work, false, peer, nullptr, block);
  }
  work->finish = [=](std::string &terms) {
    type.fold(op, terms.data(), count, comm->size, destination);
  };
  return enqueue(work);
}

ncclResult_t transfer(bool is_send, const void *address, size_t size, int peer, ncclComm *comm,
                      CUstream stream) {
  if (!group)
    return violate("a send or receive outside a group blocks");
  if (peer < 0 || peer >= comm->size || !is_usable(comm, address, size))
    return violate("a send or receive has a wrong peer, communicator, context or buffer");
  group->comm = comm;
  group->stream = stream;
  add(*group, is_send, peer, address, size);
  return ncclSuccess;
}

} // namespace

extern "C" {

const char *stand_in_nccl_report() {
  static std::string text;
  text = std::move(report);
  report.clear();
  return text.c_str();
}

void stand_in_nccl_fail() { is_failing = true; }

const char *ncclGetErrorString(ncclResult_t) { return "the stand-in refuses"; }

const char *ncclGetLastError(ncclComm_t) { return report.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::snprintf(id->internal, sizeof id->internal, "%s/XXXXXX",
                std::getenv("NCCL_STAND_IN_FOLDER"));
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  int gpu = -1;
  if (stand_in_check_memory(nullptr, 0, &gpu) != CUDA_SUCCESS || rank < 0 || rank >= size)
    return violate("a communicator needs a current context, and a rank below its size");
  *comm = new ncclComm{id.internal, size, rank, gpu, true, 0, {}, {}};
  post((*comm)->folder + "/" + std::to_string(rank), std::to_string(gpu));
  for (int peer = 0; peer < size; ++peer)
    while (access(((*comm)->folder + "/" + std::to_string(peer)).c_str(), F_OK) != 0)
      usleep(500);
  report += "ncclCommInitRank on GPU " + std::to_string(gpu) + "\n";
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm->is_live)
    return violate("the communicator has ended");
  comm->is_live = false;
  report += "ncclCommAbort\n";
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->is_live || comm->unfinished > 0)
    return violate("the communicator has ended, or destroying it would wait for its work");
  comm->is_live = false;
  report += "ncclCommDestroy\n";
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  *state = ncclSuccess;
  return comm->is_live ? ncclSuccess : violate("the communicator has ended");
}

ncclResult_t ncclAllReduce(const void *source, void *destination, size_t count,
                           ncclDataType_t dtype, ncclRedOp_t op, ncclComm_t comm, CUstream stream) {
  return reduce(__func__, false, source, destination, count, dtype, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *source, void *destination, size_t count,
                               ncclDataType_t dtype, ncclRedOp_t op, ncclComm_t comm,
                               CUstream stream) {
  return reduce(__func__, true, source, destination, count, dtype, op, comm, stream);
}

ncclResult_t ncclAllGather(const void *source, void *destination, size_t count,
                           ncclDataType_t dtype, ncclComm_t comm, CUstream stream) {
  size_t block = count * kTypes.at(dtype).size;
  if (!is_usable(comm, source, block) || !is_usable(comm, destination, block * comm->size))
    return violate("ncclAllGather has a wrong communicator, context or buffer");
  Work *work = new Work{comm, stream, __func__, {}, {}, {}};
  for (int peer = 0; peer < comm->size; ++peer) {
    add(*work, true, peer, source, block);
    add(*work, false, peer, (char *)destination + peer * block, block);
  }
  return enqueue(work);
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t dtype, int peer,
                      ncclComm_t comm, CUstream stream) {
  return transfer(true, source, count * kTypes.at(dtype).size, peer, comm, stream);
}

ncclResult_t ncclRecv(void *destination, size_t count, ncclDataType_t dtype, int peer,
                      ncclComm_t comm, CUstream stream) {
  return transfer(false, destination, count * kTypes.at(dtype).size, peer, comm, stream);
}

ncclResult_t ncclGroupStart() {
  if (group)
    return violate("the stand-in lacks nested groups");
  group = new Work{nullptr, nullptr, "ncclGroup", {}, {}, {}};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Work *work = group;
  group = nullptr;
  return !work ? violate("no group has started") : work->comm ? enqueue(work) : ncclSuccess;
}

} // extern "C"
