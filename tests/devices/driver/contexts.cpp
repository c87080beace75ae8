// Initialization, devices and contexts; the checks that all calls share; and the tests' controls.

#include <mutex>

#include "state.h"

namespace stand_in {
namespace {

constexpr int kMostGpus = 4;

std::mutex lock;
std::map<std::string, int64_t> settings = {{"version", 13000},
                                           {"init_result", CUDA_SUCCESS},
                                           {"gpus", 2},
                                           {"major", 9},
                                           {"minor", 0},
                                           {"multiprocessors", 5},
                                           {"grid", 2147483647},
                                           {"shared_bytes", 227 * 1024},
                                           {"memory_bytes", int64_t{16} << 30},
                                           {"is_lost", 0},
                                           {"failing_call", 0},
                                           {"failure", CUDA_ERROR_UNKNOWN}};
std::map<std::string, int64_t> calls;
std::string violations, failed_call;
const char *running_call;

bool is_initialized;
Context contexts[kMostGpus];
std::map<const void *, std::shared_ptr<Object>> objects;
// Kept so that no handle is ever handed out twice.
std::vector<std::shared_ptr<Object>> dead_objects;
thread_local std::vector<int> context_stack;

void check_device(CUdevice device) {
  require(device >= 0 && device < setting("gpus"), "no such device", CUDA_ERROR_INVALID_DEVICE);
}

void check_traits(int traits) {
  // As in a child of fork.
  if (setting("is_lost"))
    throw Failure{CUDA_ERROR_NOT_INITIALIZED};
  if (traits & kNeedsInit)
    require(is_initialized, "cuInit has not been called", CUDA_ERROR_NOT_INITIALIZED);
  if ((traits & kNeedsContext) == kNeedsContext) {
    CUresult sticky = contexts[current_gpu()].sticky;
    if (sticky != CUDA_SUCCESS && !(traits & kCleansUp))
      throw Failure{sticky};
  }
  if (traits & kUnsafe)
    check_unsafe_call();
  if (!(traits & kCleansUp) && setting("failing_call") > 0 && --settings["failing_call"] == 0) {
    failed_call = running_call;
    throw Failure{static_cast<CUresult>(setting("failure"))};
  }
}

} // namespace

void violate(CUresult result, const std::string &rule) {
  violations += running_call + (": " + rule) + "\n";
  throw Failure{result};
}

CUresult api(const char *name, int traits, const std::function<void()> &body) {
  std::lock_guard held(lock);
  running_call = name;
  ++calls[name];
  try {
    check_traits(traits);
    body();
    return CUDA_SUCCESS;
  } catch (const Failure &failure) {
    return failure.result;
  }
}

int64_t setting(const std::string &name) { return settings.at(name); }

int current_gpu() {
  require(!context_stack.empty(), "no context is current", CUDA_ERROR_INVALID_CONTEXT);
  require(contexts[context_stack.back()].references > 0, "the context has been released",
          CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context_stack.back();
}

Context &context_of(int gpu) { return contexts[gpu]; }

void *adopt(std::shared_ptr<Object> object, const char *kind) {
  object->kind = kind;
  object->gpu = current_gpu();
  objects[object.get()] = object;
  return object.get();
}

std::shared_ptr<Object> find_object(const void *handle) {
  auto found = objects.find(handle);
  require(found != objects.end(), "the handle is not live", CUDA_ERROR_INVALID_HANDLE);
  require(found->second->gpu == current_gpu(), "the handle belongs to another context",
          CUDA_ERROR_INVALID_HANDLE);
  return found->second;
}

void forget(const void *handle) {
  dead_objects.push_back(find_object(handle));
  objects.erase(handle);
}

std::vector<std::shared_ptr<Object>> live_objects() {
  std::vector<std::shared_ptr<Object>> live;
  for (const auto &[handle, object] : objects)
    live.push_back(object);
  return live;
}

extern "C" {

void stand_in_set(const char *name, int64_t value) {
  std::lock_guard held(lock);
  settings.at(name) = value;
}

// Words or lines of text. All but "live" are cleared by being read.
const char *stand_in_report(const char *topic) {
  std::lock_guard held(lock);
  static thread_local std::string text;
  text.clear();
  if (std::strcmp(topic, "violations") == 0) {
    text.swap(violations);
  } else if (std::strcmp(topic, "failed_call") == 0) {
    text.swap(failed_call);
  } else if (std::strcmp(topic, "calls") == 0) {
    for (const auto &[name, count] : calls)
      text += name + " " + std::to_string(count) + "\n";
    calls.clear();
  } else {
    for (const auto &[handle, object] : objects)
      text += object->kind + std::string(" ");
    for (const Context &context : contexts)
      text += context.references > 0 ? "context " : "";
  }
  return text.c_str();
}

CUresult cuDriverGetVersion(int *version) {
  API(kPlain, { *version = static_cast<int>(setting("version")); });
}

CUresult cuInit(unsigned flags) {
  API(kPlain, {
    require(flags == 0, "the flags must be 0");
    if (setting("init_result") != CUDA_SUCCESS)
      throw Failure{static_cast<CUresult>(setting("init_result"))};
    if (setting("gpus") == 0)
      throw Failure{CUDA_ERROR_NO_DEVICE};
    is_initialized = true;
  });
}

CUresult cuGetErrorName(CUresult result, const char **name) {
#define NAMED(error) result == error ? #error:
  *name = NAMED(CUDA_ERROR_UNKNOWN) NAMED(CUDA_ERROR_OUT_OF_MEMORY)
      NAMED(CUDA_ERROR_ILLEGAL_ADDRESS) NAMED(CUDA_ERROR_INVALID_VALUE) nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult result, const char **meaning) {
  return cuGetErrorName(result, meaning);
}

CUresult cuDeviceGetCount(int *count) {
  API(kNeedsInit, { *count = static_cast<int>(setting("gpus")); });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  API(kNeedsInit, {
    check_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
  API(kNeedsInit, {
    check_device(device);
    snprintf(name, capacity, "Stand-in GPU");
  });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  static const std::map<CUdevice_attribute, const char *> kSettings = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, "major"},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "minor"},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, "multiprocessors"},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, "grid"},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, "shared_bytes"}};
  API(kNeedsInit, {
    check_device(device);
    require(kSettings.count(attribute), "the stand-in lacks this attribute");
    *value = static_cast<int>(setting(kSettings.at(attribute)));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device) {
  API(kNeedsInit, {
    check_device(device);
    if (contexts[device].references++ == 0) {
      contexts[device].legacy_stream = std::make_shared<Stream>();
      contexts[device].legacy_stream->gpu = device;
    }
    *handle = reinterpret_cast<CUcontext>(&contexts[device]);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  API(kNeedsInit | kCleansUp, {
    check_device(device);
    require(contexts[device].references > 0, "the context is not retained",
            CUDA_ERROR_INVALID_CONTEXT);
    if (--contexts[device].references == 0)
      contexts[device] = {};
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  API(kNeedsInit | kCleansUp, {
    for (int gpu = 0; gpu < kMostGpus; ++gpu)
      if (handle == reinterpret_cast<CUcontext>(&contexts[gpu]) && contexts[gpu].references > 0)
        return context_stack.push_back(gpu);
    violate(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
  });
}

CUresult cuCtxPopCurrent(CUcontext *handle) {
  API(kNeedsContext | kCleansUp, {
    *handle = reinterpret_cast<CUcontext>(&contexts[current_gpu()]);
    context_stack.pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext *handle) {
  API(kNeedsInit, {
    *handle = context_stack.empty() ? nullptr
                                    : reinterpret_cast<CUcontext>(&contexts[context_stack.back()]);
  });
}

} // extern "C"
} // namespace stand_in
