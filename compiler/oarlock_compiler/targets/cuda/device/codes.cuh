// How mma.sync gets codes from shared memory, widening those that it cannot multiply as they are.
//
// The terms of a sum may come in any order that both factors share. So, whatever a factor's type,
// each of four neighbouring lanes takes eight adjacent terms of every group of 32.

enum class Scale { none, f32, e8m0, e4m3 };

// What holds scales. Narrow ones share words, since to take a word apart is to wait for its load.
template <Scale S> struct Scaling {
  typedef u32 Type;
};
template <> struct Scaling<Scale::f32> {
  typedef float Type;
};

// A factor that is multiplied as F. A line is one step of the sum, for one row or column.
// Unless `BY_COLUMN`, the columns of a warp share their f32 scale.
template <Factor F, Factor STORED_AS, Scale SCALED_BY, u32 TERMS_IN_A_BLOCK, bool BY_COLUMN = false>
struct Codes {
  static constexpr bool HAS_COLUMN_SCALES = BY_COLUMN;
  static constexpr Factor MULTIPLIED = F, STORED = STORED_AS;
  static constexpr Scale SCALE = SCALED_BY;
  static constexpr u32 BLOCK = TERMS_IN_A_BLOCK, GROUPS = STEP_TERMS<F> / 32;
  static constexpr u32 GROUP_BYTES = 4 * FACTOR_BITS<STORED>, BYTES = GROUPS * GROUP_BYTES;
  static constexpr bool HAS_NARROW_SCALES = SCALE == Scale::e8m0 || SCALE == Scale::e4m3;

  // Of one line.
  typedef typename Scaling<SCALE>::Type ScaleWord;
  static constexpr u32 SCALE_WORDS = HAS_NARROW_SCALES ? (STEP_TERMS<F> / BLOCK + 3) / 4 : 1;
  static constexpr u32 SCALE_BYTES = SCALE == Scale::none ? 0 : 4 * SCALE_WORDS;
};

// Lines that would share banks keep their groups in different orders.
template <class C> OAR_DEVICE u32 code_offset(u32 line, u32 byte) {
  return line * C::BYTES + (byte ^ line / (LINE_BYTES / C::BYTES) % C::GROUPS * C::GROUP_BYTES);
}

// From a code at the top of each half of a word. Its fields are moved into a 16-bit float's, and
// an exact product then corrects the bias, for subnormals too.
template <Factor F, Factor CODE> OAR_DEVICE u32 widen_halves(u32 codes) {
  constexpr u32 BOTH = 0x10001, SIGNS = 0x8000 * BOTH;
  constexpr u32 EXPONENT = F == Factor::bf16 ? 8 : 5;
  constexpr u32 CODE_EXPONENT = CODE == Factor::e5m2 ? 5 : CODE == Factor::e4m3 ? 4 : 2;
  constexpr u32 CORRECTION = (1 << EXPONENT) - 1 - (1 << (CODE_EXPONENT - 1));
  const u32 sizes = codes & (IS_FP8<CODE> ? 0x7f00 : 0x7000) * BOTH;
  u32 bits = (codes & SIGNS) | sizes >> (EXPONENT - CODE_EXPONENT);
  if constexpr (IS_FP8<CODE> && EXPONENT != CODE_EXPONENT) {
    // NaN and infinity need every bit of the wider exponent.
    const u32 specials = (sizes + (CODE == Factor::e4m3 ? 0x100 : 0x400) * BOTH) & SIGNS;
    bits |= specials - (specials >> 8);
  }
  return multiply_pairs<F>(bits, (CORRECTION << (15 - EXPONENT)) * BOTH);
}

// The codes 2*pair and 2*pair + 1 of some words, as a pair of 16-bit floats.
template <Factor F, Factor CODE, int N> OAR_DEVICE u32 widen_pair(const u32 (&words)[N], u32 pair) {
  if constexpr (CODE == Factor::e2m1) {
    return widen_halves<F, CODE>(pick_bytes(words[0] << 4, words[0], 0x4000 + 0x1010 * pair));
  } else if constexpr (IS_FP8<CODE>) {
    return widen_halves<F, CODE>(pick_bytes(words[pair / 2], 0, pair % 2 ? 0x3020 : 0x1000));
  } else {
    // A byte in the last place of 2**23 is a float already.
    const u32 raised = words[pair / 2] ^ 0x80808080, picks = 0x7440 + pair % 2 * 2;
    return narrow_pair<F>(bit_cast<float>(pick_bytes(raised, 0x4b000000, picks)) - 8388736.f,
                          bit_cast<float>(pick_bytes(raised, 0x4b000000, picks + 1)) - 8388736.f);
  }
}

// In both halves of a word.
template <Factor F, Scale S> OAR_DEVICE u32 widen_scale(u32 code) {
  static_assert(S == Scale::e4m3 || F == Factor::bf16, "f16 lacks the range");
  if constexpr (S == Scale::e4m3)
    return widen_halves<F, Factor::e4m3>(code * 0x1000100);
  else
    return (code << 7 | (code == 0 || code == 255) << 6) * 0x10001;
}

// This lane's part of a line, as two words for each slice. Widened codes take their narrow scales
// with them, since 16 bits hold those products exactly.
template <class C>
OAR_DEVICE void load_line(u32 (&words)[8], const u8 *tile, const u8 *scales, u32 line, u32 part) {
  constexpr u32 WORDS = 8 / C::GROUPS;
  constexpr Factor F = C::MULTIPLIED, HALF = F == Factor::tf32 ? Factor::f16 : F;
  OAR_UNROLL
  for (u32 group = 0; group < C::GROUPS; ++group) {
    u32 stored[C::GROUP_BYTES / 16], *const own = words + group * WORDS;
    const u32 byte = group * C::GROUP_BYTES + part * sizeof stored;
    load_vector(stored, (const u32 *)(tile + code_offset<C>(line, byte)));
    if constexpr (C::STORED == F) {
      OAR_UNROLL
      for (u32 word = 0; word < WORDS; ++word)
        own[word] = stored[word];
    } else {
      u32 scale = 0;
      if constexpr (C::HAS_NARROW_SCALES)
        scale = widen_scale<HALF, C::SCALE>(
            load(scales + line * C::SCALE_BYTES + (32 * group + 8 * part) / C::BLOCK));
      OAR_UNROLL
      for (u32 pair = 0; pair < 4; ++pair) {
        u32 both = widen_pair<HALF, C::STORED>(stored, pair);
        if constexpr (C::HAS_NARROW_SCALES)
          both = multiply_pairs<HALF>(both, scale);
        if constexpr (F == Factor::tf32) {
          own[2 * pair] = bit_cast<u32>(f32_from_f16(both));
          own[2 * pair + 1] = bit_cast<u32>(f32_from_f16(both >> 16));
        } else {
          own[pair] = both;
        }
      }
    }
  }
}

// A line's scales as `mma_with_scales` takes them, for each slice.
template <class C> OAR_DEVICE void load_scales(u32 (&words)[4], const u8 *scales, u32 line) {
  u32 stored[C::SCALE_WORDS];
  load_vector(stored, (const u32 *)(scales + line * C::SCALE_BYTES));
  OAR_UNROLL
  for (u32 slice = 0; slice < SLICES_IN_A_STEP; ++slice) {
    const u32 byte = slice * C::SCALE_BYTES / SLICES_IN_A_STEP;
    words[slice] = stored[byte / 4] >> byte % 4 * 8;
  }
}

// The scale that a step's sums are yet to be multiplied by.
template <class C> OAR_DEVICE float wide_scale(const u8 *scales, u32 line) {
  return C::SCALE == Scale::f32 ? load((const float *)scales + line) : 1.f;
}
