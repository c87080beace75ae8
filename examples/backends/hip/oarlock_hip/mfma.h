// The functions that mfma.py names.

typedef float Sums __attribute__((vector_size(16)));
typedef i16 Bf16Factors __attribute__((vector_size(8)));
typedef _Float16 F16Factors __attribute__((vector_size(8)));

// The three zeros ask for no broadcast between lanes.
#define OAR_MFMA(name, Element, Factors, builtin)                                                  \
  OAR_DEVICE void name(float (&result)[4], const Element *left, const Element *right,              \
                       const float (&sums)[4]) {                                                   \
    Factors a, b;                                                                                  \
    __builtin_memcpy(&a, left, sizeof a);                                                          \
    __builtin_memcpy(&b, right, sizeof b);                                                         \
    const Sums total = builtin(a, b, Sums{sums[0], sums[1], sums[2], sums[3]}, 0, 0, 0);           \
    __builtin_memcpy(result, &total, sizeof total);                                                \
  }

OAR_MFMA(mfma_bf16, u16, Bf16Factors, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
OAR_MFMA(mfma_f16, u16, F16Factors, __builtin_amdgcn_mfma_f32_16x16x16f16)
OAR_MFMA(mfma_f32, float, float, __builtin_amdgcn_mfma_f32_16x16x4f32)
