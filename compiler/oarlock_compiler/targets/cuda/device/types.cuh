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
enum class Factor { bf16, f16, tf32 };

// Which axis of a factor's tile is contiguous: that of the sum, or the rows or columns.
enum class Major { k, mn };

// A CUtensorMap.
struct alignas(128) TensorMap {
  u64 words[16];
};
