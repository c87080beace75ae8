// A stand-in for NVIDIA's driver. It refuses what the documentation forbids, and does work as late
// as the documentation allows. It is stricter in one way: asynchronous copies need pinned memory.

#ifndef STAND_IN_STATE_H
#define STAND_IN_STATE_H

#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace stand_in {

// An error that a correct program can meet.
struct Failure {
  CUresult result;
};

// Notes that the program has broken a rule, and fails the call.
[[noreturn]] void violate(CUresult result, const std::string &rule);

inline void require(bool holds, const char *rule, CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (!holds)
    violate(result, rule);
}

enum Traits {
  kPlain = 0,
  kNeedsInit = 1,
  kNeedsContext = 2 | kNeedsInit,
  // Cleaning up needs it, so it gets no injected failure and no sticky error.
  kCleansUp = 4,
  // "Potentially unsafe" while a stream is being captured.
  kUnsafe = 8,
};

// Runs the body of an entry point, under the one lock.
CUresult api(const char *name, int traits, const std::function<void()> &body);
#define API(traits, ...) return stand_in::api(__func__, traits, [&] __VA_ARGS__)

// What the machine is like. Tests change these through stand_in_set.
int64_t setting(const std::string &name);

struct Object {
  virtual ~Object() = default;
  const char *kind = nullptr;
  int gpu = 0;
};

struct Stream : Object {
  std::deque<std::function<void()>> pending;
  uint64_t finished = 0;
};

struct Context {
  int references = 0;
  CUresult sticky = CUDA_SUCCESS;
  std::shared_ptr<Stream> legacy_stream;
};

int current_gpu();
Context &context_of(int gpu);

void *adopt(std::shared_ptr<Object> object, const char *kind);
// A live object of the current context.
std::shared_ptr<Object> find_object(const void *handle);
void forget(const void *handle);
std::vector<std::shared_ptr<Object>> live_objects();

template <typename T> std::shared_ptr<T> find(const void *handle) {
  auto object = std::dynamic_pointer_cast<T>(find_object(handle));
  require(object != nullptr, "the handle is of another kind", CUDA_ERROR_INVALID_HANDLE);
  return object;
}

// streams.cpp
void enqueue(CUstream stream, std::function<void()> work);
void finish_all_streams();
void check_unsafe_call();

// memory.cpp
struct Range {
  uint64_t address;
  uint64_t size;
};
// The live allocation on `gpu` that holds the address; empty if there is none.
Range allocation_around(uint64_t address, int gpu);
bool is_on_gpu(uint64_t address, uint64_t size, int gpu);
// The host may touch device memory only while one of these lives; otherwise it crashes.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
};

// modules.cpp
struct Launch;

struct Function : Object {
  std::string name;
  std::vector<size_t> parameter_sizes;
  unsigned most_threads = 1024;
  unsigned most_shared_bytes = 48 * 1024;
  bool is_unloaded = false;
  // Empty for a cubin, whose launches are only checked.
  std::function<void(const Launch &)> run;
};

// launches.cpp
struct Launch {
  std::shared_ptr<Function> function;
  unsigned grid, threads, shared_bytes;
  std::vector<std::vector<uint64_t>> parameters;
};

// ptx.cpp
std::shared_ptr<Function> compile_ptx(const std::string &text);

} // namespace stand_in

#endif
