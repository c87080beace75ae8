// The primitives that need sm_90a: mbarriers, the tensor memory accelerator and wgmma.

OAR_DEVICE void mbarrier_init(u64 *barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

OAR_DEVICE void mbarrier_arrive(u64 *barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Arrives, and makes the phase wait for so many bytes of copies too.
OAR_DEVICE void mbarrier_arrive_expecting(u64 *barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits until the barrier's current phase does not have this parity.
OAR_DEVICE void mbarrier_wait(u64 *barrier, u32 parity) {
  asm volatile("{\n"
               ".reg .pred done;\n"
               "again:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra again;\n"
               "}" ::"r"(shared_address(barrier)),
               "r"(parity)
               : "memory");
}

// Shows this thread's writes to shared memory, and its new mbarriers, to TMA and wgmma.
OAR_DEVICE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies the box at some coordinates, innermost first, and counts its bytes on the barrier.
OAR_DEVICE void tma_load(void *shared, const TensorMap *map, u64 *barrier, i32 x, i32 y, i32 z,
                         i32 w) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(shared)),
               "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

// A whole warpgroup gives up registers, or claims them.
template <int COUNT> OAR_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> OAR_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Comes before the first wgmma, and before one whose registers other code has touched.
OAR_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OAR_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> OAR_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wgmma fence or wait.
template <int N> OAR_DEVICE void pin_registers(float (&sums)[N]) {
  OAR_UNROLL
  for (int i = 0; i < N; ++i)
    asm volatile("" : "+f"(sums[i])::"memory");
}

template <int N> OAR_DEVICE void pin_registers(u32 (&factors)[N]) {
  OAR_UNROLL
  for (int i = 0; i < N; ++i)
    asm volatile("" : "+r"(factors[i])::"memory");
}

// clang-format off
#define OAR_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OAR_NAMES_64 OAR_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OAR_NAMES_128 OAR_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OAR_SUMS_4(kind, i) kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3])
#define OAR_SUMS_8(kind, i) OAR_SUMS_4(kind, i), OAR_SUMS_4(kind, i + 4)
#define OAR_SUMS_16(kind, i) OAR_SUMS_8(kind, i), OAR_SUMS_8(kind, i + 8)
#define OAR_SUMS_32(kind, i) OAR_SUMS_16(kind, i), OAR_SUMS_16(kind, i + 16)
#define OAR_SUMS_64(kind, i) OAR_SUMS_32(kind, i), OAR_SUMS_32(kind, i + 32)
#define OAR_SUMS_128(kind, i) OAR_SUMS_64(kind, i), OAR_SUMS_64(kind, i + 64)

#define OAR_FROM_SHARED \
  "l"(a), "l"(b), "r"((u32)accumulates), "n"((int)(A == Major::mn)), "n"((int)(B == Major::mn))
#define OAR_FROM_REGISTERS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulates), \
  "n"((int)(B == Major::mn))

#define OAR_WGMMA(left, right, count, form, kind, from, factors, adds, rest) \
  if constexpr (N == count && F == Factor::left && G == Factor::right) \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " adds ", 0;\n" \
                 "wgmma.mma_async.sync.aligned." form " {" OAR_NAMES_##count "}, " factors \
                 ", adds" rest ";\n}" \
                 : OAR_SUMS_##count(kind, 0) : OAR_FROM_##from : "memory")

#define OAR_WGMMA_OF_SHAPE(count, shape, from, factors, adds, transposes) \
  OAR_WGMMA(bf16, bf16, count, shape "k16.f32.bf16.bf16", "+f", from, factors, adds, ", 1, 1" transposes); \
  OAR_WGMMA(f16, f16, count, shape "k16.f32.f16.f16", "+f", from, factors, adds, ", 1, 1" transposes); \
  OAR_WGMMA(tf32, tf32, count, shape "k8.f32.tf32.tf32", "+f", from, factors, adds, ", 1, 1"); \
  OAR_WGMMA(e4m3, e4m3, count, shape "k32.f32.e4m3.e4m3", "+f", from, factors, adds, ", 1, 1"); \
  OAR_WGMMA(e4m3, e5m2, count, shape "k32.f32.e4m3.e5m2", "+f", from, factors, adds, ", 1, 1"); \
  OAR_WGMMA(e5m2, e4m3, count, shape "k32.f32.e5m2.e4m3", "+f", from, factors, adds, ", 1, 1"); \
  OAR_WGMMA(e5m2, e5m2, count, shape "k32.f32.e5m2.e5m2", "+f", from, factors, adds, ", 1, 1"); \
  OAR_WGMMA(s8, s8, count, shape "k32.s32.s8.s8", "+r", from, factors, adds, "")
// clang-format on

// Starts a warpgroup's 64 x 2N products over 32 bytes of each row and column, from two descriptors
// of shared memory. They are added to the sums, or replace them. FP8's sums keep about 14 bits.
// `G` is as for `mma`.
template <Factor F, Major A, Major B, Factor G = F, int N>
OAR_DEVICE void wgmma(Sum<F> (&sums)[N], u64 a, u64 b, bool accumulates) {
  static_assert(F == G || (IS_FP8<F> && IS_FP8<G>), "there is no such instruction");
  static_assert((N == 32 || N == 64 || N == 128) && F != Factor::e2m1, "there is no such one here");
  static_assert(FACTOR_BITS<F> == 16 || (A == Major::k && B == Major::k), "it cannot transpose");
  OAR_WGMMA_OF_SHAPE(32, "m64n64", SHARED, "%32, %33", "%34", ", %35, %36");
  OAR_WGMMA_OF_SHAPE(64, "m64n128", SHARED, "%64, %65", "%66", ", %67, %68");
  OAR_WGMMA_OF_SHAPE(128, "m64n256", SHARED, "%128, %129", "%130", ", %131, %132");
}

// As `wgmma`, but each warp has its 16 rows of A as `mma` takes them. Those registers must keep
// their values until the wait.
template <Factor F, Major B, int N>
OAR_DEVICE void wgmma_from_registers(Sum<F> (&sums)[N], const u32 (&a)[4], u64 b,
                                     bool accumulates = true) {
  static_assert((N == 32 || N == 64 || N == 128) && F != Factor::e2m1, "there is no such one here");
  static_assert(FACTOR_BITS<F> == 16 || B == Major::k, "it cannot transpose");
  constexpr Factor G = F;
  OAR_WGMMA_OF_SHAPE(32, "m64n64", REGISTERS, "{%32, %33, %34, %35}, %36", "%37", ", %38");
  OAR_WGMMA_OF_SHAPE(64, "m64n128", REGISTERS, "{%64, %65, %66, %67}, %68", "%69", ", %70");
  OAR_WGMMA_OF_SHAPE(128, "m64n256", REGISTERS, "{%128, %129, %130, %131}, %132", "%133", ", %134");
}
