// How the kernels that use TMA fill a ring of stages.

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
