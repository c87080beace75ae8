// How the kernels that use mma.sync fill their tiles and read them.

template <Factor F, Major M, u32 COUNT, u32 THREADS, class Index, class Fetch>
OAR_DEVICE void fetch_tile(u8 *tile, Index batch, Index origin, Index step, Fetch fetch) {
  static_assert(COUNT % PANEL_LINES == 0 && COUNT * 8 % THREADS == 0, "threads share it evenly");
  const Index term = step * STEP_TERMS<F>;
  const u32 chunk = thread_index() % 8;
  OAR_UNROLL
  for (u32 first = 0; first < COUNT; first += THREADS / 8) {
    const u32 line = first + thread_index() / 8;
    u8 *destination = tile + chunk_offset(line, chunk);
    if constexpr (M == Major::k)
      fetch(destination, batch, origin + line, term + chunk * CHUNK_TERMS<F>);
    else
      fetch(destination, batch, origin + (line / PANEL_LINES * 64 + chunk * 8),
            term + line % PANEL_LINES);
  }
}

// One slice of 16 rows or columns, as four matrices. A lane names the one whose address it gives
// by its half of those 16, and its half of the slice.
template <Major M>
OAR_DEVICE void load_fragment(u32 (&words)[4], const u8 *tile, u32 first, u32 slice, u32 index_half,
                              u32 slice_half) {
  const u32 index = first + 8 * index_half, line = thread_index() % 8;
  if constexpr (M == Major::k)
    load_matrices<false>(words, tile + chunk_offset(index + line, 2 * slice + slice_half));
  else
    load_matrices<true>(
        words, tile + chunk_offset(index / 64 * PANEL_LINES + 16 * slice + 8 * slice_half + line,
                                   index % 64 / 8));
}

// Adds to a warp's 16 rows of sums the products of one slice, with a tile's first 2N columns.
template <Factor F, Major M, int N>
OAR_DEVICE void multiply_slice(float (&sums)[N], const u32 (&left)[4], const u8 *tile, u32 slice,
                               u32 matrix) {
  OAR_UNROLL
  for (u32 column = 0; column < 2 * N; column += 16) {
    u32 right[4];
    load_fragment<M>(right, tile, column, slice, matrix / 2, matrix % 2);
    mma<F>(*(float (*)[4])(sums + column / 2), left, right[0], right[1]);
    mma<F>(*(float (*)[4])(sums + column / 2 + 4), left, right[2], right[3]);
  }
}
