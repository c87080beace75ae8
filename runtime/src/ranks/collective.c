#include "ranks/collective.h"

#include <string.h>

#include "dtype.h"
#include "plan.h"

static const char *const KINDS[] = {
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "send", "recv"};
static const char *const COMBINERS[] = {"sum", "prod", "max", "min"};

const char *oar_collective_name(oar_collective_kind kind) { return KINDS[kind]; }

const char *oar_combiner_name(oar_combiner combiner) { return COMBINERS[combiner]; }

bool oar_is_reduction(oar_collective_kind kind) {
  return kind == OAR_ALL_REDUCE || kind == OAR_REDUCE_SCATTER;
}

static const oar_grouping *find_grouping(oar_reader *reader, oar_plan *plan, oar_axes axes) {
  oar_grouping **link = &plan->groupings;
  while (*link && memcmp(&(*link)->axes, &axes, sizeof axes) != 0)
    link = &(*link)->next;
  if (!*link && (*link = oar_reader_allocate(reader, 1, sizeof **link)))
    **link = (oar_grouping){.axes = axes, .index = plan->grouping_count++};
  return *link;
}

static void read_pairs(oar_reader *reader, oar_collective *collective) {
  static const char PROBLEM[] = "a permute names a member that its group lacks, or names one twice";
  enum { SENDS = 1, RECEIVES = 2 };
  size_t members = (size_t)collective->group_size;
  collective->pairs = oar_read_list(reader, sizeof(oar_pair), &collective->pair_count);
  bool is_message = oar_is_message(collective->kind);
  oar_require(reader, !is_message || collective->pair_count == 1, "a message needs one pair");
  if (collective->pair_count == 0)
    return;
  oar_require(reader, is_message || collective->kind == OAR_PERMUTE,
              "only a permute may have pairs");
  unsigned char *roles = oar_reader_allocate(reader, members, 1);
  for (size_t i = 0; i < collective->pair_count && reader->status == OAR_OK; ++i) {
    oar_pair *pair = &collective->pairs[i];
    pair->from = (int32_t)oar_read_index(reader, members, PROBLEM);
    pair->to = (int32_t)oar_read_index(reader, members, PROBLEM);
    oar_require(reader, !(roles[pair->from] & SENDS) && !(roles[pair->to] & RECEIVES), PROBLEM);
    oar_require(reader, !is_message || pair->from != pair->to, "a rank sends a message to itself");
    roles[pair->from] |= SENDS;
    roles[pair->to] |= RECEIVES;
  }
}

oar_collective *oar_read_collective(oar_reader *reader, oar_plan *plan) {
  oar_collective *collective = oar_reader_allocate(reader, 1, sizeof *collective);
  if (!collective)
    return NULL;
  collective->kind = oar_read_choice(reader, "collective", KINDS, OAR_COUNT(KINDS));
  oar_axes axes = oar_read_axes(reader, &plan->artifact.mesh);
  collective->grouping = find_grouping(reader, plan, axes);
  collective->group_size = oar_group_size(&plan->artifact.mesh, &axes);
  const char *dtype = oar_read_string(reader);
  collective->dtype = oar_dtype_named(dtype);
  if (collective->dtype == OAR_DTYPE_NONE || oar_is_complex(collective->dtype))
    oar_refuse(reader, "dtype", dtype);
  collective->combiner = oar_read_choice(reader, "combiner", COMBINERS, OAR_COUNT(COMBINERS));
  read_pairs(reader, collective);
  return collective;
}

void oar_match_waits(oar_reader *reader, oar_plan *plan, oar_entry_point *entry) {
  /* By ticket, the step that is under way. */
  const oar_step **holders = oar_reader_allocate(reader, entry->step_count + 1, sizeof *holders);
  size_t under_way = 0;
  for (size_t i = 0; i < entry->step_count && reader->status == OAR_OK; ++i) {
    oar_step *step = &entry->steps[i];
    if (step->kind == OAR_COLLECTIVE && step->is_overlapped) {
      size_t ticket = 1;
      while (holders[ticket])
        ++ticket;
      holders[step->collective->ticket = ticket] = step;
      plan->last_ticket = ticket > plan->last_ticket ? ticket : plan->last_ticket;
      ++under_way;
    } else if (step->kind == OAR_WAIT) {
      const oar_step *awaited = &entry->steps[step->awaited];
      size_t ticket = awaited->collective ? awaited->collective->ticket : 0;
      oar_require(reader, holders[ticket] == awaited, "a wait names no collective under way");
      holders[ticket] = NULL;
      --under_way;
    }
  }
  oar_require(reader, under_way == 0, "nothing waits for an overlapped collective");
}

static bool overlap(const oar_buffer *a, const oar_buffer *b, const int64_t *values) {
  return a->space == b->space && a->index == b->index && values[a->size] > 0 &&
         values[b->size] > 0 && values[a->offset] - values[b->offset] < values[b->size] &&
         values[b->offset] - values[a->offset] < values[a->size];
}

static const char *placement_problem(const oar_step *step, const int64_t *values) {
  const oar_buffer *buffers = step->buffers;
  int64_t element = (int64_t)oar_dtype_size(step->collective->dtype);
  for (size_t i = 0; i < step->buffer_count; ++i) {
    int64_t alignment = i < OAR_SENT_COUNTS ? element : (int64_t)sizeof(int64_t);
    if (values[buffers[i].size] > 0 && values[buffers[i].offset] % alignment != 0)
      return "has a buffer that is not aligned to its elements";
    for (size_t j = 0; j < i; ++j)
      if (overlap(&buffers[i], &buffers[j], values) &&
          ((step->collective->kind != OAR_ALL_REDUCE && !oar_is_message(step->collective->kind)) ||
           values[buffers[i].offset] != values[buffers[j].offset]))
        return "has buffers that overlap";
  }
  return NULL;
}

const char *oar_collective_problem(const oar_step *step, const int64_t *values) {
  const oar_collective *collective = step->collective;
  oar_collective_kind kind = collective->kind;
  int64_t members = collective->group_size;
  int64_t source = values[step->buffers[OAR_SOURCE].size];
  int64_t destination = values[step->buffers[OAR_DESTINATION].size];
  int64_t blocks_in = kind == OAR_REDUCE_SCATTER || kind == OAR_ALL_TO_ALL ? members : 1;
  int64_t blocks_out = kind == OAR_ALL_GATHER || kind == OAR_ALL_TO_ALL ? members : 1;
  int64_t block = source / blocks_in;
  if (source % blocks_in != 0 || destination % blocks_out != 0 ||
      destination / blocks_out != block || block % (int64_t)oar_dtype_size(collective->dtype) != 0)
    return "has buffers that are not equal blocks of whole elements";
  if (collective->is_ragged) {
    int64_t row = values[collective->row_bytes], counts = members * (int64_t)sizeof(int64_t);
    if (row <= 0 ? row < 0 || block > 0 : block % row != 0)
      return "has blocks that are not whole rows";
    int64_t sent = values[step->buffers[OAR_SENT_COUNTS].size];
    if (sent == 0 || sent % counts != 0 || values[step->buffers[OAR_RECEIVED_COUNTS].size] != sent)
      return "does not have as many counts for each member of its group";
    if (sent > OAR_LARGEST_MESSAGE)
      return "has too many counts";
  }
  return placement_problem(step, values);
}
