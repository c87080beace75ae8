// What the kernels and both forms of the primitives share.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

// The type of a tensor core's factors. Memory and registers hold their bits.
enum class Factor { bf16, f16, tf32, e4m3, e5m2, s8, e2m1 };

template <Factor F>
constexpr u32 FACTOR_BITS = F == Factor::tf32   ? 32
                            : F < Factor::tf32  ? 16
                            : F == Factor::e2m1 ? 4
                                                : 8;

template <Factor F> constexpr bool IS_FP8 = F == Factor::e4m3 || F == Factor::e5m2;

// The type of their sums.
template <Factor F> struct Summed {
  typedef float Type;
};
template <> struct Summed<Factor::s8> {
  typedef u32 Type;
};
template <Factor F> using Sum = typename Summed<F>::Type;

// Which axis of a factor's tile is contiguous: that of the sum, or the rows or columns.
enum class Major { k, mn };

// A CUtensorMap.
struct alignas(128) TensorMap {
  u64 words[16];
};
