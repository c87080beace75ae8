// Launches, tensor maps, and graphs of launches.

#include "state.h"

namespace stand_in {
namespace {

// An encoded map is the form that kernels take on the host, scrambled, with this as its last word.
constexpr uint64_t kEncoded = 0x5EA1ED0A5EA1ED0A;
constexpr size_t kMapWords = sizeof(CUtensorMap) / 8;

struct Node {
  Launch launch;
  std::vector<const Node *> dependencies;
};

struct Graph : Object {
  std::deque<Node> nodes;
};

struct Executable : Object {
  const Graph *source;
  std::vector<std::pair<const Node *, Launch>> order;
};

std::vector<uint64_t> read_parameter(const void *place, size_t size) {
  require(place, "a parameter's address is NULL");
  std::vector<uint64_t> words((size + 7) / 8);
  std::memcpy(words.data(), place, size);
  if (size == sizeof(CUtensorMap)) {
    for (uint64_t &word : words)
      word ^= kEncoded;
    require(words.back() == 0, "a tensor map does not come from cuTensorMapEncodeTiled");
  }
  return words;
}

// The parameters are copied now, as the real driver copies them.
Launch accept(const CUDA_KERNEL_NODE_PARAMS &p) {
  auto function = find<Function>(p.func);
  require(p.gridDimY == 1 && p.gridDimZ == 1 && p.blockDimY == 1 && p.blockDimZ == 1 && !p.extra,
          "the stand-in has only one dimension, and no `extra`");
  require(p.gridDimX >= 1 && p.gridDimX <= setting("grid"), "the grid is empty or too large");
  require(p.blockDimX >= 1 && p.blockDimX <= function->most_threads,
          "the block is empty or too large");
  require(p.sharedMemBytes <= function->most_shared_bytes,
          "the kernel has not opted in to this much shared memory");
  require(p.kernelParams, "there are no parameters");
  Launch launch{function, p.gridDimX, p.blockDimX, p.sharedMemBytes, {}};
  size_t total = 0;
  for (size_t size : function->parameter_sizes) {
    launch.parameters.push_back(read_parameter(p.kernelParams[launch.parameters.size()], size));
    total += size;
  }
  require(total <= 32764, "the parameters are too large");
  return launch;
}

void submit(const Launch &launch, CUstream stream) {
  enqueue(stream, [launch] {
    require(!launch.function->is_unloaded, "a kernel's module was unloaded before it ran",
            CUDA_ERROR_LAUNCH_FAILED);
    if (launch.function->run)
      launch.function->run(launch);
  });
}

// Of the orders that the dependencies allow, this takes the one least like that of creation.
void schedule(const Node &node, std::map<const Node *, bool> &is_placed, Executable &executable) {
  if (std::exchange(is_placed[&node], true))
    return;
  for (const Node *dependency : node.dependencies)
    schedule(*dependency, is_placed, executable);
  executable.order.emplace_back(&node, node.launch);
}

uint64_t element_bytes(CUtensorMapDataType type) {
  switch (type) {
  case CU_TENSOR_MAP_DATA_TYPE_UINT8:
    return 1;
  case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    return 2;
  case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    return 4;
  case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    return 8;
  default:
    violate(CUDA_ERROR_INVALID_VALUE, "the stand-in has only unsigned elements");
  }
}

} // namespace

extern "C" {

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  CUDA_KERNEL_NODE_PARAMS described{function, grid_x,       grid_y,     grid_z, block_x, block_y,
                                    block_z,  shared_bytes, parameters, extra,  nullptr, nullptr};
  API(kNeedsContext, { submit(accept(described), stream); });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *base, const cuuint64_t *extents, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  API(kNeedsContext, {
    require(setting("major") >= 9, "tensor maps need sm_90", CUDA_ERROR_NOT_SUPPORTED);
    require(reinterpret_cast<uintptr_t>(map) % 64 == 0, "the map is not aligned to 64 bytes");
    require(rank == 4 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                swizzle <= CU_TENSOR_MAP_SWIZZLE_128B,
            "the stand-in has only rank 4, no interleaving and the plain swizzles");
    require(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, "no such promotion");
    require(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, "only floats can be filled with NaN");
    uint64_t words[kMapWords] = {};
    uint64_t address = words[0] = reinterpret_cast<uint64_t>(base);
    uint64_t element = words[1] = element_bytes(type);
    uint64_t span = words[2] = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
    require(address % 16 == 0, "the address is not aligned to 16 bytes");
    require(is_on_gpu(address, 1, current_gpu()), "the address is not on the GPU");
    for (size_t axis = 0; axis < rank; ++axis) {
      require(extents[axis] >= 1 && extents[axis] <= uint64_t{1} << 32,
              "an extent is out of range");
      require(box[axis] >= 1 && box[axis] <= 256, "a side of the box is out of range");
      require(steps[axis] == 1, "the stand-in has only element strides of 1");
      words[3 + axis] = extents[axis];
      words[10 + axis] = box[axis];
    }
    for (size_t axis = 0; axis + 1 < rank; ++axis) {
      require(strides[axis] % 16 == 0 && strides[axis] < uint64_t{1} << 40,
              "a stride is not a multiple of 16 below 2^40");
      words[7 + axis] = strides[axis];
    }
    require(box[0] * element % 16 == 0, "a row of the box is not a multiple of 16 bytes");
    require(span == 0 || box[0] * element <= span, "a row of the box is longer than the swizzle");
    for (size_t i = 0; i < kMapWords; ++i)
      map->opaque[i] = words[i] ^ kEncoded;
  });
}

CUresult cuGraphCreate(CUgraph *handle, unsigned flags) {
  API(kNeedsContext, {
    require(flags == 0, "the flags must be 0");
    *handle = static_cast<CUgraph>(adopt(std::make_shared<Graph>(), "graph"));
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  API(kNeedsContext | kCleansUp, { forget(find<Graph>(handle).get()); });
}

CUresult cuGraphAddKernelNode(CUgraphNode *handle, CUgraph owner, const CUgraphNode *dependencies,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *described) {
  API(kNeedsContext, {
    std::deque<Node> &nodes = find<Graph>(owner)->nodes;
    Node added;
    added.launch = accept(*described);
    for (const Node &node : nodes)
      for (size_t i = 0; i < count; ++i)
        if (reinterpret_cast<const Node *>(dependencies[i]) == &node)
          added.dependencies.push_back(&node);
    require(added.dependencies.size() == count, "a dependency is not a node of the graph");
    *handle = reinterpret_cast<CUgraphNode>(&nodes.emplace_back(added));
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *handle, CUgraph source,
                                     unsigned long long flags) {
  API(kNeedsContext | kUnsafe, {
    require(flags == 0, "the stand-in lacks the flags");
    auto executable = std::make_shared<Executable>();
    executable->source = find<Graph>(source).get();
    std::map<const Node *, bool> is_placed;
    const std::deque<Node> &nodes = executable->source->nodes;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node)
      schedule(*node, is_placed, *executable);
    *handle = static_cast<CUgraphExec>(adopt(executable, "executable"));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  API(kNeedsContext | kCleansUp, { forget(find<Executable>(handle).get()); });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode wanted,
                                        const CUDA_KERNEL_NODE_PARAMS *described) {
  API(kNeedsContext, {
    auto executable = find<Executable>(handle);
    find<Graph>(executable->source); // A node ends with its graph.
    for (auto &[node, launch] : executable->order)
      if (node == reinterpret_cast<const Node *>(wanted)) {
        launch = accept(*described);
        return;
      }
    violate(CUDA_ERROR_INVALID_VALUE, "the node is not of the graph that was instantiated");
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  API(kNeedsContext, {
    for (const auto &[node, launch] : find<Executable>(handle)->order)
      submit(launch, stream);
  });
}

} // extern "C"
} // namespace stand_in
