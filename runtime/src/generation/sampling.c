#include "sampling.h"

#include <math.h>
#include <string.h>

/* SplitMix64's step. */
static uint64_t scramble(uint64_t word) {
  word += UINT64_C(0x9E3779B97F4A7C15);
  word = (word ^ word >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
  word = (word ^ word >> 27) * UINT64_C(0x94D049BB133111EB);
  return word ^ word >> 31;
}

double oar_draw(uint64_t seed, uint64_t row, uint64_t step) {
  return (double)(scramble(scramble(scramble(seed) + row) + step) >> 11) * 0x1p-53;
}

/* The first of the largest, or -1 if any is NaN. */
static int32_t find_peak(const float *logits, int32_t count) {
  int32_t best = 0;
  float peak = -INFINITY;
  for (int32_t token = 0; token < count; ++token)
    if (!(logits[token] <= peak)) {
      if (isnan(logits[token]))
        return -1;
      peak = logits[best = token];
    }
  return best;
}

/* The candidates before `end` are a heap, whose root is the likeliest. */
static void sift_down(oar_candidate *heap, int64_t end, int64_t parent) {
  oar_candidate moved = heap[parent];
  for (int64_t child; (child = 2 * parent + 1) < end; parent = child) {
    child += child + 1 < end && heap[child + 1].logit > heap[child].logit;
    if (heap[child].logit <= moved.logit)
      break;
    heap[parent] = heap[child];
  }
  heap[parent] = moved;
}

/* Moves the root behind the heap, and returns the heap's new end. */
static int32_t take_likeliest(oar_candidate *heap, int32_t end) {
  oar_candidate root = heap[0];
  heap[0] = heap[--end];
  sift_down(heap, end, 0);
  heap[end] = root;
  return end;
}

typedef struct distribution {
  oar_candidate *candidates;
  /* Those from `first` to `end` are still in the running. */
  int32_t first;
  int32_t end;
  double peak;
  double temperature;
} distribution;

/* For x <= 0, to about 1e-11. The runtime does not link the maths library. */
static double exponential(double x) {
  if (!(x > -700))
    return 0;
  const double LN2 = 0.6931471805599453;
  int64_t halvings = (int64_t)(0.5 - x * (1 / LN2));
  double rest = x + (double)halvings * LN2, series = 1, power;
  static const double RECIPROCALS[] = {1. / 9, 1. / 8, 1. / 7, 1. / 6, 1. / 5,
                                       1. / 4, 1. / 3, .5,     1};
  for (size_t i = 0; i < sizeof RECIPROCALS / sizeof *RECIPROCALS; ++i)
    series = 1 + series * (rest * RECIPROCALS[i]);
  uint64_t bits = (uint64_t)(1023 - halvings) << 52;
  memcpy(&power, &bits, sizeof power);
  return series * power;
}

static double weight(const distribution *d, int32_t index) {
  return exponential((d->candidates[index].logit - d->peak) / d->temperature);
}

static double total_weight(const distribution *d) {
  double total = 0;
  for (int32_t index = d->first; index < d->end; ++index)
    total += weight(d, index);
  return total;
}

/* Sorts no more of the vocabulary than is kept. */
static void keep_likeliest(distribution *d, int64_t top_k, double top_p) {
  oar_candidate *heap = d->candidates;
  int32_t unsorted = d->end;
  for (int32_t parent = unsorted / 2 - 1; parent >= 0; --parent)
    sift_down(heap, unsorted, parent);
  if (top_k > 0) {
    /* A tie for the last place keeps both. */
    while (unsorted > 0 && (d->end - unsorted < top_k || heap[0].logit == heap[unsorted].logit))
      unsorted = take_likeliest(heap, unsorted);
    d->first = unsorted;
  }
  if (top_p < 1) {
    double wanted = top_p * total_weight(d), kept = 0;
    int32_t first = d->end;
    do {
      if (first-- == unsorted)
        unsorted = take_likeliest(heap, unsorted);
      kept += weight(d, first);
    } while (kept < wanted && first > d->first);
    d->first = first;
  }
}

int32_t oar_choose_token(const oar_generation *request, const float *logits, int32_t count,
                         double draw, oar_candidate *room) {
  int32_t chosen = find_peak(logits, count);
  if (chosen < 0 || request->temperature == 0)
    return chosen;
  if (isinf(logits[chosen]))
    return -1;
  for (int32_t token = 0; token < count; ++token)
    room[token] = (oar_candidate){logits[token], token};
  distribution d = {room, 0, count, logits[chosen], request->temperature};
  int64_t top_k = request->top_k < count ? request->top_k : 0;
  double top_p = request->top_p > 0 ? request->top_p : 1;
  if (top_k > 0 || top_p < 1)
    keep_likeliest(&d, top_k, top_p);

  double left = draw * total_weight(&d);
  for (int32_t index = d.first; index < d.end; ++index)
    if ((left -= weight(&d, index)) < 0)
      return room[index].token;
  /* Rounding has left a sliver over. */
  return chosen;
}
