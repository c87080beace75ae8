#include "copier.h"

#include <string.h>

/* A tensor's axes, and one for the bytes of an element. */
enum { AXES = OAR_MAX_RANK + 1, THREADS = 256, BLOCKS_PER_MULTIPROCESSOR = 32, LARGEST_UNIT = 16 };

typedef struct axis {
  uint64_t extent;
  uint64_t from_stride;
  uint64_t to_stride;
} axis;

/* The kernel moves `count` units of `unit` bytes. The innermost axis comes first. */
typedef struct parameters {
  uint64_t from;
  uint64_t to;
  oar_gpu_workspace unused;
  uint64_t count;
  uint64_t unit;
  axis axes[AXES];
} parameters;

static const oar_gpu_kernel KERNEL = {
    .symbol = "oar_copy", .threads = THREADS, .buffer_count = 2, .scalar_count = 2 + 3 * AXES};

/* clang-format off */
#define EACH_AXIS(X) \
  X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) X(16)

#define DECLARE_AXIS(n) \
  ",\n.param .u64 extent" #n ", .param .u64 from_stride" #n ", .param .u64 to_stride" #n

/* Takes this axis's index out of %rest, unless that is all there is left of it. */
#define WALK_AXIS(n) \
  "ld.param.u64 %extent, [extent" #n "];\n" \
  "ld.param.u64 %from_stride, [from_stride" #n "];\n" \
  "ld.param.u64 %to_stride, [to_stride" #n "];\n" \
  "setp.lt.u64 %p, %rest, %extent;\n" \
  "@%p bra LAST_AXIS;\n" \
  "rem.u64 %index, %rest, %extent;\n" \
  "div.u64 %rest, %rest, %extent;\n" \
  "mad.lo.u64 %from, %index, %from_stride, %from;\n" \
  "mad.lo.u64 %to, %index, %to_stride, %to;\n"

#define MOVE_UNIT(bytes, type, value) \
  "setp.eq.u64 %p, %unit, " #bytes ";\n" \
  "@%p ld.global." type " " value ", [%from];\n" \
  "@%p st.global." type " [%to], " value ";\n"

/* The driver compiles PTX for whichever GPU it has, so the runtime needs no cubins of its own. */
static const char PTX[] =
    ".version 7.0\n"
    ".target sm_80\n"
    ".address_size 64\n"
    ".visible .entry oar_copy(.param .u64 source, .param .u64 destination,\n"
    ".param .u64 scratch, .param .u64 fault, .param .u64 count, .param .u64 unit"
    EACH_AXIS(DECLARE_AXIS) ")\n"
    "{\n"
    ".reg .pred %p;\n"
    ".reg .b32 %block, %blocks, %thread, %threads, %word;\n"
    ".reg .b64 %item, %step, %count, %unit, %rest, %index, %extent;\n"
    ".reg .b64 %from, %to, %from_stride, %to_stride, %low, %high;\n"
    "ld.param.u64 %count, [count];\n"
    "ld.param.u64 %unit, [unit];\n"
    "mov.u32 %block, %ctaid.x;\n"
    "mov.u32 %blocks, %nctaid.x;\n"
    "mov.u32 %thread, %tid.x;\n"
    "mov.u32 %threads, %ntid.x;\n"
    "cvt.u64.u32 %item, %thread;\n"
    "mad.wide.u32 %item, %block, %threads, %item;\n"
    "mul.wide.u32 %step, %blocks, %threads;\n"
    "NEXT_ITEM:\n"
    "setp.lt.u64 %p, %item, %count;\n"
    "@!%p ret;\n"
    "ld.param.u64 %from, [source];\n"
    "ld.param.u64 %to, [destination];\n"
    "cvta.to.global.u64 %from, %from;\n"
    "cvta.to.global.u64 %to, %to;\n"
    "mov.u64 %rest, %item;\n"
    EACH_AXIS(WALK_AXIS)
    "LAST_AXIS:\n"
    "mad.lo.u64 %from, %rest, %from_stride, %from;\n"
    "mad.lo.u64 %to, %rest, %to_stride, %to;\n"
    MOVE_UNIT(1, "u8", "%word")
    MOVE_UNIT(2, "u16", "%word")
    MOVE_UNIT(4, "u32", "%word")
    MOVE_UNIT(8, "u64", "%low")
    MOVE_UNIT(16, "v2.u64", "{%low, %high}")
    "add.u64 %item, %item, %step;\n"
    "bra NEXT_ITEM;\n"
    "}\n";
/* clang-format on */

/* Starts from single bytes, joins the axes that continue each other on both sides, and then moves
 * as many bytes at once as every address allows. */
static parameters plan(const oar_device_strided_copy *copy) {
  parameters planned = {.from = (uintptr_t)copy->source, .to = (uintptr_t)copy->destination};
  axis *last = planned.axes;
  *last = (axis){copy->element_bytes, 1, 1};
  uint64_t dense = copy->element_bytes, addresses = planned.from | planned.to;
  for (size_t i = copy->rank; i-- > 0; dense *= (uint64_t)copy->shape[i]) {
    axis next = {(uint64_t)copy->shape[i],
                 copy->source_strides ? (uint64_t)copy->source_strides[i] : dense,
                 copy->destination_strides ? (uint64_t)copy->destination_strides[i] : dense};
    if (next.extent == 1 || (next.from_stride == last->extent * last->from_stride &&
                             next.to_stride == last->extent * last->to_stride)) {
      last->extent *= next.extent;
    } else {
      *++last = next;
      addresses |= next.from_stride | next.to_stride;
    }
  }
  planned.unit = UINT64_C(1) << __builtin_ctzll(addresses | planned.axes[0].extent | LARGEST_UNIT);
  planned.count = dense / planned.unit;
  planned.axes[0] = (axis){planned.axes[0].extent / planned.unit, planned.unit, planned.unit};
  return planned;
}

static oar_device_status load(const oar_device *gpu, oar_cuda_copier *copier,
                              oar_device_error *error) {
  CUmodule module = copier->module;
  if (!module)
    OAR_CUDA_TRY(gpu, error, cuModuleLoadData, &module, PTX);
  copier->module = module;
  CUfunction function;
  OAR_CUDA_TRY(gpu, error, cuModuleGetFunction, &function, module, KERNEL.symbol);
  copier->function = function;
  return OAR_DEVICE_OK;
}

oar_device_status oar_cuda_append_copy(const oar_device *gpu, oar_cuda_copier *copier,
                                       const oar_device_strided_copy *copy, oar_cuda_batch *batch,
                                       oar_device_error *error) {
  if (!copier->function) {
    oar_cuda_visit visit;
    OAR_DEVICE_TRY(oar_cuda_enter(gpu, &visit, error));
    OAR_DEVICE_TRY(oar_cuda_leave(gpu, &visit, load(gpu, copier, error)));
  }
  parameters planned = plan(copy);
  int64_t grid =
      oar_gpu_grid(&KERNEL, (int64_t)((planned.count - 1) / THREADS + 1), gpu->multiprocessors,
                   gpu->multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
  uint64_t *words;
  OAR_DEVICE_TRY(oar_cuda_append(batch, &KERNEL, copier->function, grid, &words, error));
  memcpy(words, &planned, sizeof planned);
  return OAR_DEVICE_OK;
}

void oar_cuda_destroy_copier(const oar_device *gpu, oar_cuda_copier *copier) {
  if (copier->module)
    gpu->cuModuleUnload(copier->module);
}
