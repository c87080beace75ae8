// Device memory, which is poisoned, never reused and out of the host's reach; and pinned memory.

#include <sys/mman.h>

#include "state.h"

namespace stand_in {
namespace {

constexpr uint64_t kAddressSpace = uint64_t{64} << 30, kPage = 64 << 10;

struct Allocation : Object {
  Range range;
};

using Allocations = std::map<uint64_t, std::shared_ptr<Allocation>>;

Allocations device_allocations, pinned_allocations;
char *address_space;
uint64_t addresses_used, bytes_in_use;
int access_depth;

const Allocation *around(const Allocations &allocations, uint64_t address, uint64_t size = 1) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin())
    return nullptr;
  const Allocation *found = std::prev(after)->second.get();
  return address + size <= found->range.address + found->range.size ? found : nullptr;
}

void remember(Allocations &allocations, const char *kind, void *address, uint64_t size) {
  auto allocation = std::make_shared<Allocation>();
  allocation->range = {reinterpret_cast<uint64_t>(address), size};
  adopt(allocation, kind);
  allocations[allocation->range.address] = allocation;
}

// As the real driver does, this waits for the GPU first.
Range release(Allocations &allocations, uint64_t address) {
  auto found = allocations.find(address);
  require(found != allocations.end(), "the address is not that of a live allocation");
  finish_all_streams();
  Range range = found->second->range;
  forget(found->second.get());
  allocations.erase(found);
  return range;
}

void check_transfer(CUdeviceptr device, const void *host, size_t size) {
  require(is_on_gpu(device, size, current_gpu()), "the device's side is not in one allocation");
  require(around(pinned_allocations, reinterpret_cast<uint64_t>(host), size),
          "the host's side is not pinned memory");
}

} // namespace

Range allocation_around(uint64_t address, int gpu) {
  const Allocation *found = around(device_allocations, address);
  return found && found->gpu == gpu ? found->range : Range{};
}

bool is_on_gpu(uint64_t address, uint64_t size, int gpu) {
  Range range = allocation_around(address, gpu);
  return range.size > 0 && address + size <= range.address + range.size;
}

DeviceAccess::DeviceAccess() {
  if (access_depth++ == 0)
    mprotect(address_space, addresses_used, PROT_READ | PROT_WRITE);
}

DeviceAccess::~DeviceAccess() {
  if (--access_depth == 0)
    mprotect(address_space, addresses_used, PROT_NONE);
}

extern "C" {

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
  API(kNeedsContext | kUnsafe, {
    require(size > 0, "the size is 0");
    if (!address_space)
      address_space = static_cast<char *>(mmap(nullptr, kAddressSpace, PROT_NONE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    uint64_t span = (size / kPage + 2) * kPage;
    if (bytes_in_use + size > static_cast<uint64_t>(setting("memory_bytes")) ||
        addresses_used + span > kAddressSpace)
      throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    char *address = address_space + addresses_used;
    addresses_used += span;
    bytes_in_use += size;
    mprotect(address, span, PROT_READ | PROT_WRITE);
    std::memset(address, 0xFF, size);
    mprotect(address, span, PROT_NONE);
    remember(device_allocations, "memory", address, size);
    *pointer = reinterpret_cast<CUdeviceptr>(address);
  });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  API(kNeedsContext | kCleansUp | kUnsafe, {
    Range range = release(device_allocations, pointer);
    bytes_in_use -= range.size;
    madvise(reinterpret_cast<void *>(range.address), range.size, MADV_DONTNEED);
  });
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  API(kNeedsContext, {
    *total = setting("memory_bytes");
    *free = *total > bytes_in_use ? *total - bytes_in_use : 0;
  });
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
  API(kNeedsContext | kUnsafe, {
    require(size > 0 && flags == 0, "the size is 0, or the stand-in lacks the flags");
    *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    remember(pinned_allocations, "pinned", *pointer, size);
  });
}

CUresult cuMemFreeHost(void *pointer) {
  API(kNeedsContext | kCleansUp | kUnsafe,
      { munmap(pointer, release(pinned_allocations, reinterpret_cast<uint64_t>(pointer)).size); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr pointer) {
  API(kNeedsInit, {
    const Allocation *device = around(device_allocations, pointer);
    const Allocation *found = device ? device : around(pinned_allocations, pointer);
    for (unsigned i = 0; i < count; ++i)
      if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *static_cast<unsigned *>(values[i]) = device  ? CU_MEMORYTYPE_DEVICE
                                              : found ? CU_MEMORYTYPE_HOST
                                                      : 0;
      else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *static_cast<int *>(values[i]) = found ? found->gpu : CU_DEVICE_INVALID;
      else
        violate(CUDA_ERROR_INVALID_VALUE, "the stand-in lacks this attribute");
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  API(kNeedsContext, {
    check_transfer(to, from, size);
    enqueue(stream, [=] { std::memcpy(reinterpret_cast<void *>(to), from, size); });
  });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  API(kNeedsContext, {
    check_transfer(from, to, size);
    enqueue(stream, [=] { std::memcpy(to, reinterpret_cast<void *>(from), size); });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  API(kNeedsContext, {
    require(is_on_gpu(to, size, current_gpu()), "the bytes are not in one allocation");
    enqueue(stream, [=] { std::memset(reinterpret_cast<void *>(to), value, size); });
  });
}

} // extern "C"
} // namespace stand_in
