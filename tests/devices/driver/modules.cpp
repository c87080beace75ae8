// Modules of three kinds: PTX, which is interpreted; a cubin, whose launches are only checked; and
// a module for `simt`, which is run. The last does not list its kernels' parameters, so they are
// read from the image's table, which lies just before the module.

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

namespace stand_in {
namespace {

using Functions = std::map<std::string, std::shared_ptr<Function>>;
using HostKernel = int(void *const *, const int64_t *, const uint64_t *, char *);

struct Module : Object {
  Functions functions;
};

template <typename T> T read_at(const char *place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

// Written from docs/artifact-format.md, and not shared with the runtime.
Functions read_table(const char *module) {
  const char *next = module;
  while (read_at<uint64_t>(next) != read_at<uint64_t>("OARGPU\0"))
    next -= 64;
  next += 16;
  auto word = [&] { return read_at<size_t>((next += 8) - 8); };
  Functions functions;
  for (size_t kernels = word(); kernels > 0; --kernels) {
    auto function = std::make_shared<Function>();
    size_t length = word();
    function->name.assign(next, length);
    next += (length / 8 + 1) * 8 + 3 * 8;
    size_t buffers = word(), scalars = word(), maps = word();
    next += maps * 7 * 8;
    std::vector<size_t> &sizes = function->parameter_sizes;
    sizes.insert(sizes.end(), buffers + 2, 8);
    sizes.insert(sizes.end(), maps, sizeof(CUtensorMap));
    sizes.insert(sizes.end(), scalars, 8);
    functions[function->name] = function;
  }
  return functions;
}

// The kernel may touch each live allocation that a parameter or a tensor map points into.
void run_on_host(HostKernel *kernel, const Launch &launch) {
  static int64_t seed;
  std::vector<void *> parameters;
  std::vector<Range> regions;
  for (const auto &words : launch.parameters) {
    parameters.push_back(const_cast<uint64_t *>(words.data()));
    if (Range range = allocation_around(words[0], launch.function->gpu); range.size > 0)
      regions.push_back(range);
  }
  int64_t geometry[] = {launch.grid,
                        launch.threads,
                        launch.shared_bytes,
                        0,
                        launch.grid,
                        ++seed,
                        static_cast<int64_t>(regions.size())};
  char message[512] = "";
  if (kernel(parameters.data(), geometry, reinterpret_cast<uint64_t *>(regions.data()), message))
    violate(CUDA_ERROR_ILLEGAL_ADDRESS, launch.function->name + " faulted: " + message);
}

Functions load_for_host(const char *data, const Elf64_Ehdr &header) {
  // Each is loaded once and kept, so that its path is never that of another.
  static std::map<std::string, void *> libraries;
  std::string bytes(data, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));
  void *&library = libraries[bytes];
  if (!library) {
    int file = memfd_create("stand-in-module", MFD_CLOEXEC);
    if (write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size()))
      library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  }
  require(library, "the module cannot be loaded", CUDA_ERROR_INVALID_IMAGE);
  Functions found;
  for (const auto &[name, function] : read_table(data))
    if (void *symbol = dlsym(library, (name + "_on_host").c_str())) {
      function->run = [symbol](const Launch &launch) {
        run_on_host(reinterpret_cast<HostKernel *>(symbol), launch);
      };
      found[name] = function;
    }
  return found;
}

// A kernel's .nv.info section is a list of {format, attribute, size or value, payload}.
void read_kernel_info(const char *next, const char *end, Function &function) {
  enum { kHasPayload = 4, kMostThreads = 0x05, kParameter = 0x17, kLargeParameter = 0x45 };
  for (; next < end; next += 4 + (next[0] == kHasPayload ? read_at<uint16_t>(next + 2) : 0)) {
    const char *payload = next + 4;
    if (next[1] == kMostThreads)
      function.most_threads = read_at<uint32_t>(payload);
    if (next[1] != kParameter && next[1] != kLargeParameter)
      continue;
    size_t ordinal = read_at<uint16_t>(payload + 4), bits = read_at<uint32_t>(payload + 8);
    function.parameter_sizes.resize(std::max(function.parameter_sizes.size(), ordinal + 1));
    function.parameter_sizes[ordinal] = next[1] == kParameter ? bits >> 18 : bits & 0xFFFF;
  }
}

Functions load_cubin(const char *data, const Elf64_Ehdr &header) {
  int64_t version = header.e_flags >> 8 & 0xFF;
  require(version / 10 == setting("major") && version % 10 <= setting("minor"),
          "the cubin is for another GPU", CUDA_ERROR_NO_BINARY_FOR_GPU);
  auto section = [&](size_t index) {
    return read_at<Elf64_Shdr>(data + header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  const std::string prefix = ".nv.info.";
  Functions listed = read_table(data), found;
  for (size_t i = 0; i < header.e_shnum; ++i) {
    std::string name = data + section(header.e_shstrndx).sh_offset + section(i).sh_name;
    if (name.rfind(prefix, 0) != 0 || !listed.count(name.substr(prefix.size())))
      continue;
    auto function = std::make_shared<Function>();
    function->name = name.substr(prefix.size());
    const char *info = data + section(i).sh_offset;
    read_kernel_info(info, info + section(i).sh_size, *function);
    // The real driver cannot know this, and would read past the parameters that it is given.
    require(function->parameter_sizes == listed[function->name]->parameter_sizes,
            "a kernel's parameters are not those that the image lists", CUDA_ERROR_INVALID_IMAGE);
    found[function->name] = function;
  }
  return found;
}

Functions load_functions(const char *data) {
  if (std::strncmp(data, ELFMAG, SELFMAG) != 0) {
    auto function = compile_ptx(data);
    return {{function->name, function}};
  }
  auto header = read_at<Elf64_Ehdr>(data);
  return header.e_machine == EM_CUDA ? load_cubin(data, header) : load_for_host(data, header);
}

} // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
  API(kNeedsContext | kUnsafe, {
    auto module = std::make_shared<Module>();
    module->functions = load_functions(static_cast<const char *>(image));
    for (const auto &[name, function] : module->functions)
      adopt(function, "function");
    *handle = static_cast<CUmodule>(adopt(module, "module"));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  API(kNeedsContext | kCleansUp | kUnsafe, {
    for (const auto &[name, function] : find<Module>(handle)->functions) {
      function->is_unloaded = true;
      forget(function.get());
    }
    forget(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction *handle, CUmodule module, const char *name) {
  API(kNeedsContext, {
    const Functions &functions = find<Module>(module)->functions;
    if (!functions.count(name))
      throw Failure{CUDA_ERROR_NOT_FOUND};
    *handle = reinterpret_cast<CUfunction>(functions.at(name).get());
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  API(kNeedsContext, {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            "the stand-in lacks this attribute");
    require(value >= 0 && value <= setting("shared_bytes"), "the GPU has less shared memory");
    find<Function>(handle)->most_shared_bytes = value;
  });
}

} // extern "C"
} // namespace stand_in
