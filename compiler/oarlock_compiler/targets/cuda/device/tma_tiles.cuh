// How the kernels that use TMA fill a ring of stages, and read it.

// A place in the ring, and the parity of its lap.
template <u32 STAGES> struct Ring {
  u32 stage = 0, lap = 0;

  OAR_METHOD void advance() {
    if (++stage == STAGES) {
      stage = 0;
      lap ^= 1;
    }
  }
};

// The descriptor of a slice of a factor that has COUNT lines for each step, from that of its first.
template <Major M, u32 COUNT> OAR_DEVICE u64 later_slice(u64 first, u32 slice) {
  const u32 step = slice / SLICES_IN_A_STEP * COUNT * LINE_BYTES;
  const u32 distance =
      tile_descriptor<M>(step, slice % SLICES_IN_A_STEP) - tile_descriptor<M>(0, 0);
  return first >> 32 << 32 | (u32)((u32)first + distance);
}

template <Major M, u32 COUNT, class Index>
OAR_DEVICE void load_tile(u8 *tile, const TensorMap *map, u64 *full, i32 origin, i32 term,
                          const Index (&batch)[2]) {
  if constexpr (M == Major::k) {
    tma_load(tile, map, full, term, origin, batch[0], batch[1]);
  } else {
    OAR_UNROLL
    for (u32 first = 0; first < COUNT; first += PANEL_LINES)
      tma_load(tile + first * LINE_BYTES, map, full, origin + first, term, batch[0], batch[1]);
  }
}
