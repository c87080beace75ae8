// Prints as JSON what NVIDIA's CuTe says of fragments, swizzles and descriptors.

#include <cstdio>

// Here a pointer to shared memory is nothing but its address.
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
static unsigned long __cvta_generic_to_shared(const void *pointer) {
  return (unsigned long)pointer;
}

#include <cute/tensor.hpp>

using namespace cute;

constexpr unsigned long TILE_ADDRESS = 0x21800;

template <class Entry> void print_table(const char *name, int rows, int columns, Entry entry) {
  std::printf("\"%s\": [", name);
  for (int row = 0; row < rows; ++row)
    for (int column = 0; column < columns; ++column)
      std::printf("%s%lu%s",
                  column ? ","
                  : row  ? ",["
                         : "[",
                  (unsigned long)entry(row, column), column + 1 < columns ? "" : "]");
  std::printf("],\n");
}

// From a thread and one of its values to a place in a column-major matrix.
template <class Layout> void print_layout(const char *owner, const char *part, Layout layout) {
  char name[64];
  std::snprintf(name, sizeof name, "%s %s", owner, part);
  print_table(name, size<0>(layout), size<1>(layout),
              [&](int thread, int value) { return layout(thread, value); });
}

template <class Instruction> void print_mma(const char *name) {
  using Traits = MMA_Traits<Instruction>;
  print_layout(name, "a", typename Traits::ALayout{});
  print_layout(name, "b", typename Traits::BLayout{});
  print_layout(name, "sums", typename Traits::CLayout{});
}

template <class Instruction> void print_scaled_mma(const char *name) {
  print_mma<Instruction>(name);
  print_layout(name, "a scales", typename MMA_Traits<Instruction>::SFALayout{});
  print_layout(name, "b scales", typename MMA_Traits<Instruction>::SFBLayout{});
}

// These count bits.
template <class Instruction> void print_ldmatrix(const char *name) {
  print_layout(name, "source", typename Copy_Traits<Instruction>::SrcLayout{});
  print_layout(name, "destination", typename Copy_Traits<Instruction>::DstLayout{});
}

// A tile of ROWS by 128 bytes of terms: each element's byte, and each slice's descriptor.
template <GMMA::Major MAJOR, int ROWS, class T, class Atom> void print_tile(int span, Atom atom) {
  constexpr int TERMS = 128 / sizeof(T);
  constexpr bool IS_K = MAJOR == GMMA::Major::K;
  // The atoms that are one span wide lie together.
  using Order = std::conditional_t<IS_K, Step<_1, _2>, Step<_2, _1>>;
  const auto layout = tile_to_shape(atom, Shape<Int<ROWS>, Int<TERMS>>{}, Order{});
  const auto tile = make_tensor(make_smem_ptr((T *)TILE_ADDRESS), layout);
  char name[64];
  const int length = std::snprintf(name, sizeof name, "tile %zu %s %d %d ", sizeof(T),
                                   IS_K ? "k" : "mn", span, ROWS);
  std::sprintf(name + length, "bytes");
  print_table(name, ROWS, TERMS,
              [&](int row, int term) { return (unsigned long)&tile(row, term) - TILE_ADDRESS; });
  std::sprintf(name + length, "descriptors");
  print_table(name, 1, 4, [&](int, int slice) {
    const auto part = local_tile(tile, Shape<Int<ROWS>, Int<TERMS / 4>>{}, make_coord(0, slice));
    return GMMA::make_gmma_desc<MAJOR>(part).desc_;
  });
}

template <int ROWS> void print_widest_swizzles() {
  print_tile<GMMA::Major::K, ROWS, half_t>(128, GMMA::Layout_K_SW128_Atom<half_t>{});
  print_tile<GMMA::Major::MN, ROWS, half_t>(128, GMMA::Layout_MN_SW128_Atom<half_t>{});
  print_tile<GMMA::Major::K, ROWS, tfloat32_t>(128, GMMA::Layout_K_SW128_Atom<tfloat32_t>{});
  print_tile<GMMA::Major::K, ROWS, int8_t>(128, GMMA::Layout_K_SW128_Atom<int8_t>{});
}

int main() {
  std::printf("{\n");
  print_mma<SM80_16x8x16_F32BF16BF16F32_TN>("mma bf16");
  print_mma<SM80_16x8x16_F32F16F16F32_TN>("mma f16");
  print_mma<SM80_16x8x8_F32TF32TF32F32_TN>("mma tf32");
  print_mma<SM89_16x8x32_F32E4M3E4M3F32_TN>("mma e4m3");
  print_mma<SM89_16x8x32_F32E5M2E5M2F32_TN>("mma e5m2");
  print_mma<SM80_16x8x32_S32S8S8S32_TN>("mma s8");
  using namespace SM120::BLOCKSCALED;
  print_scaled_mma<SM120_16x8x32_TN_VS<float_e4m3_t, float_e4m3_t, float, float_ue8m0_t, 32>>(
      "scaled e4m3");
  print_scaled_mma<SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>>(
      "scaled e2m1");
  print_ldmatrix<SM75_U32x4_LDSM_N>("ldmatrix straight");
  print_ldmatrix<SM75_U16x8_LDSM_T>("ldmatrix transposed");
  print_layout("wgmma 2", "a", GMMA::ALayout_64x16{});
  print_layout("wgmma 1", "a", GMMA::ALayout_64x32{});
  print_layout("wgmma 64", "sums", GMMA::CLayout_64x64{});
  print_layout("wgmma 128", "sums", GMMA::CLayout_64x128{});
  print_layout("wgmma 256", "sums", GMMA::CLayout_64x256{});

  print_widest_swizzles<64>();
  print_widest_swizzles<128>();
  print_widest_swizzles<256>();
  print_tile<GMMA::Major::K, 64, half_t>(64, GMMA::Layout_K_SW64_Atom<half_t>{});
  print_tile<GMMA::Major::K, 64, half_t>(32, GMMA::Layout_K_SW32_Atom<half_t>{});
  print_tile<GMMA::Major::K, 64, half_t>(16, GMMA::Layout_K_INTER_Atom<half_t>{});
  print_tile<GMMA::Major::MN, 64, half_t>(64, GMMA::Layout_MN_SW64_Atom<half_t>{});
  print_tile<GMMA::Major::MN, 64, half_t>(32, GMMA::Layout_MN_SW32_Atom<half_t>{});
  print_tile<GMMA::Major::MN, 64, half_t>(16, GMMA::Layout_MN_INTER_Atom<half_t>{});
  std::printf("\"tile address\": %lu}\n", TILE_ADDRESS);
}
