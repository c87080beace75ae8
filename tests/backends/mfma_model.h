// MFMA on the host. It finds each element's lane and register by the formulas that AMD's Matrix
// Instruction Calculator prints, which go the other way from the layouts that the backend gives.

typedef float ModelSums __attribute__((vector_size(16)));

static float widened(float value) { return value; }
static float widened(i16 bits) { return bit_cast<float>((u32)bits << 16); }
static float widened(_Float16 value) { return f32_from_f16(bit_cast<u16>(value)); }

template <int DEPTH, class Element, class Factors>
static ModelSums model_mfma(Factors a, Factors b, ModelSums sums, int, int, int) {
  constexpr int HELD = DEPTH / 4;
  static thread_local float all_a[1024][4], all_b[1024][4];
  const u32 first = thread_index() / 64 * 64, lane = thread_index() % 64;
  for (int slot = 0; slot < HELD; ++slot) {
    all_a[first + lane][slot] = widened(((Element *)&a)[slot]);
    all_b[first + lane][slot] = widened(((Element *)&b)[slot]);
  }
  warp_barrier();
  // D[i][j] is register i % 4 of lane 16 * (i / 4) + j.
  for (u32 i = 0; i < 16; ++i)
    if (const u32 j = lane - 16 * (i / 4); j < 16)
      for (int k = 0; k < DEPTH; ++k)
        sums[i % 4] += all_a[first + 16 * (k / HELD) + i][k % HELD] *
                       all_b[first + 16 * (k / HELD) + j][k % HELD];
  warp_barrier();
  return sums;
}

#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k model_mfma<16, i16>
#define __builtin_amdgcn_mfma_f32_16x16x16f16 model_mfma<16, _Float16>
#define __builtin_amdgcn_mfma_f32_16x16x4f32 model_mfma<4, float>
