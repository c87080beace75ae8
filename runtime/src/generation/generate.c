/* The loop of generation: the prompt in pieces, then one call of the step for each token. */

#include <inttypes.h>
#include <math.h>

#include "cache.h"
#include "checksum.h"
#include "error.h"
#include "ranks/agreement.h"
#include "sampling.h"

enum {
  /* The most tokens of a prompt that one call takes, which bounds the arena. */
  PIECE = 512,
  /* A cache that must grow gets room for this many tokens more, or for half as many again. */
  SPARE_TOKENS = 256,
};

typedef struct text {
  oar_context *context;
  oar_frame *frame;
  const oar_generation_settings *settings;
  const oar_generation *request;
  /* Rank 0's, so that all ranks draw the same tokens. */
  uint64_t seed;
  int32_t vocabulary;
  /* Counts of tokens: at most, in the caches, and that the caches have room for. */
  int64_t limit;
  int64_t past;
  int64_t capacity;
  /* [batch, limit] */
  int64_t *mask;
  int64_t *positions;
  /* [batch]: what the next call reads, what the caller is told, and whether the row has ended. */
  int64_t *latest;
  int64_t *reported;
  bool *has_ended;
  /* [batch, vocabulary] */
  float *logits;
  oar_candidate *candidates;
  oar_tensor *inputs;
} text;

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

static oar_status check_sizes(const oar_generation_settings *settings,
                              const oar_generation *request, oar_error *error) {
  int64_t most_rows = 1, length = request->length, longest = settings->max_length;
  for (size_t i = 0; i < settings->step->dimension_count; ++i) {
    const oar_dimension *dimension = &settings->step->dimensions[i];
    if (dimension->input == OAR_STEP_TOKENS && dimension->axis == 0)
      most_rows = lesser(dimension->maximum, INT16_MAX);
  }
  if (request->batch < 1 || request->batch > most_rows)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "input 'input_ids' has a batch of %" PRId64 ", but must have 1 to %" PRId64,
                    request->batch, most_rows);
  if (length < 1 || !request->input_ids)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the prompt, 'input_ids', has no tokens");
  if (request->max_new_tokens < 0)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "max_new_tokens is %" PRId64 ", which is negative",
                    request->max_new_tokens);
  if (length >= longest + (request->max_new_tokens == 0))
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the prompt does not fit: it has %" PRId64 " tokens, and the maximum length is "
                    "%" PRId64 ", new tokens included; shorten it, or compile with a larger "
                    "--max-length if the model allows one",
                    length, longest);
  if (request->max_new_tokens > longest - length)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "a prompt of %" PRId64 " tokens and %" PRId64 " new ones do not fit in the "
                    "maximum length, %" PRId64 "; ask for at most %" PRId64 ", or compile with a "
                    "larger --max-length if the model allows one",
                    length, request->max_new_tokens, longest, longest - length);
  return OAR_OK;
}

static oar_status check_request(const oar_generation_settings *settings,
                                const oar_generation *request, oar_error *error) {
  if (request->struct_size != sizeof *request)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "oar_generation.struct_size is %zu, but this runtime knows only %zu",
                    request->struct_size, sizeof *request);
  if (!settings->step)
    return oar_fail(error, OAR_UNSUPPORTED, "the model cannot generate: %s", settings->obstacle);
  if (!(request->temperature >= 0) || isinf(request->temperature))
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "temperature is %g, but must be finite and not negative", request->temperature);
  if (request->top_k < 0)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "top_k is %" PRId64 ", which is negative",
                    request->top_k);
  if (!(request->top_p >= 0 && request->top_p <= 1))
    return oar_fail(error, OAR_INVALID_ARGUMENT, "top_p is %g, but must be from 0 to 1",
                    request->top_p);
  OAR_TRY(check_sizes(settings, request, error));
  for (int64_t i = 0; request->attention_mask && i < request->batch * request->length; ++i)
    if (request->attention_mask[i] != 0 && request->attention_mask[i] != 1)
      return oar_fail(error, OAR_INVALID_ARGUMENT,
                      "input 'attention_mask' holds %" PRId64 ", but may hold only 0 and 1",
                      request->attention_mask[i]);
  return OAR_OK;
}

/* Takes all of the text's arrays from one block of the context's, the most aligned first. */
static oar_status find_room(text *t, oar_error *error) {
  size_t batch = (size_t)t->request->batch, cells = batch * (size_t)t->limit;
  size_t vocabulary = (size_t)t->vocabulary, inputs = t->frame->entry->input_count;
  size_t bytes = inputs * sizeof *t->inputs + 2 * (cells + batch) * sizeof(int64_t) +
                 vocabulary * (sizeof *t->candidates + batch * sizeof(float)) +
                 batch * sizeof(bool);
  OAR_TRY(oar_reserve_on_host(&t->context->text, bytes, error));
  t->inputs = t->context->text.memory;
  t->mask = (int64_t *)(t->inputs + inputs);
  t->positions = t->mask + cells;
  t->latest = t->positions + cells;
  t->reported = t->latest + batch;
  t->candidates = (oar_candidate *)(t->reported + batch);
  t->logits = (float *)(t->candidates + vocabulary);
  t->has_ended = (bool *)(t->logits + batch * vocabulary);
  return OAR_OK;
}

/* As transformers does: padding has no position, and shows itself unless it also ends texts. */
static void number_tokens(text *t) {
  const oar_generation *request = t->request;
  int64_t pad = t->settings->pad_token;
  bool hides_padding = pad >= 0 && !oar_is_end_token(t->settings, pad);
  for (int64_t row = 0; row < request->batch; ++row) {
    int64_t *mask = t->mask + row * t->limit, *positions = t->positions + row * t->limit;
    int64_t shown = 0, column = 0;
    for (; column < request->length; ++column) {
      int64_t given = row * request->length + column;
      mask[column] = request->attention_mask ? request->attention_mask[given]
                                             : !hides_padding || request->input_ids[given] != pad;
      positions[column] = mask[column] ? shown++ : 0;
    }
    for (; column < t->limit; ++column) {
      mask[column] = 1;
      positions[column] = positions[column - 1] + 1;
    }
    t->has_ended[row] = false;
  }
}

static oar_tensor columns(const text *t, const int64_t *first, int64_t count,
                          const int64_t *strides) {
  return (oar_tensor){.data = (void *)first,
                      .dtype = OAR_INT64,
                      .rank = 2,
                      .shape = {t->request->batch, count},
                      .strides = strides};
}

/* Returns what the ranks agree on, or on one rank its own status. */
static oar_status agree(const text *t, oar_vote *vote, oar_error *error) {
  oar_job *job = t->context->model->ranks.job;
  return job ? oar_agree(job, vote, error) : vote->status;
}

static oar_status make_room_in_caches(text *t, int64_t total, oar_error *error) {
  if (t->past == 0)
    OAR_TRY(oar_shape_caches(&t->context->model->plan, t->frame, total, t->inputs, error));
  int64_t needed = total > t->request->length ? total : t->request->length;
  t->capacity = lesser(t->limit, needed + (needed / 2 > SPARE_TOKENS ? needed / 2 : SPARE_TOKENS));
  return oar_grow_caches(t->context, t->frame, t->inputs, t->past, t->capacity, error);
}

/* Adds `count` tokens to each row, and leaves the logits after the last. Rows of `tokens` are
 * `row_length` apart. */
static oar_status advance(text *t, const int64_t *tokens, int64_t count, int64_t row_length,
                          oar_error *error) {
  const oar_entry_point *step = t->frame->entry;
  int64_t batch = t->request->batch, total = t->past + count;
  const int64_t word = sizeof(int64_t);
  int64_t token_strides[] = {row_length * word, word}, strides[] = {t->limit * word, word};
  t->inputs[OAR_STEP_TOKENS] = columns(t, tokens, count, token_strides);
  t->inputs[OAR_STEP_MASK] = columns(t, t->mask + t->past, count, strides);
  t->inputs[OAR_STEP_POSITIONS] = columns(t, t->positions + t->past, count, strides);
  t->inputs[OAR_STEP_PAST_MASK] = columns(t, t->mask, t->past, strides);
  if (total > t->capacity) {
    oar_vote vote = {.topic = OAR_STARTING_A_CALL, .status = make_room_in_caches(t, total, error)};
    OAR_TRY(agree(t, &vote, error));
  }
  for (size_t i = OAR_STEP_FIRST_CACHE; i < step->input_count; ++i)
    t->inputs[i].shape[0] = total;
  oar_tensor logits = {
      .data = t->logits, .dtype = OAR_FLOAT32, .rank = 2, .shape = {batch, t->vocabulary}};
  oar_call call = {sizeof call, NULL, step, t->inputs, step->input_count, &logits, 1};
  t->past = total;
  return oar_run(t->context, &call, error);
}

/* Chooses new token number `step` of each row, and counts the rows that go on after it. */
static oar_status choose_tokens(text *t, int64_t step, int64_t *open_rows, oar_error *error) {
  const oar_generation_settings *settings = t->settings;
  *open_rows = 0;
  for (int64_t row = 0; row < t->request->batch; ++row) {
    if (t->has_ended[row]) {
      t->reported[row] = settings->pad_token >= 0 ? settings->pad_token : settings->end_tokens[0];
      continue;
    }
    double draw = oar_draw(t->seed, (uint64_t)row, (uint64_t)step);
    int64_t token = oar_choose_token(t->request, t->logits + row * t->vocabulary, t->vocabulary,
                                     draw, t->candidates);
    if (token < 0)
      return oar_fail(error, OAR_CHECK_FAILED,
                      "the logits for new token %" PRId64 " of row %" PRId64 " are not finite; "
                      "check the weights, or compile at a wider precision",
                      step, row);
    t->latest[row] = t->reported[row] = token;
    t->has_ended[row] = oar_is_end_token(settings, token);
    *open_rows += !t->has_ended[row];
  }
  return OAR_OK;
}

static oar_status continue_text(text *t, oar_error *error) {
  const oar_generation *request = t->request;
  while (t->past < request->length)
    OAR_TRY(advance(t, request->input_ids + t->past, lesser(PIECE, request->length - t->past),
                    request->length, error));
  for (int64_t step = 0;; ++step) {
    int64_t open_rows;
    oar_vote vote = {.topic = OAR_CHOOSING_TOKENS,
                     .status = choose_tokens(t, step, &open_rows, error)};
    if (vote.status == OAR_OK) {
      vote.fingerprint = oar_checksum(t->reported, (size_t)request->batch * sizeof *t->reported);
      vote.wants_to_stop = !request->receive(request->user_data, t->reported);
    }
    OAR_TRY(agree(t, &vote, error));
    if (vote.wants_to_stop || open_rows == 0 || step + 1 == request->max_new_tokens)
      return OAR_OK;
    OAR_TRY(advance(t, t->latest, 1, 1, error));
  }
}

static void keep_caches_on_device(oar_frame *frame, bool is_resident) {
  for (size_t i = OAR_STEP_FIRST_CACHE; i < frame->entry->input_count; ++i)
    frame->arguments.items[i].is_resident = is_resident;
}

static oar_status start_text(text *t, oar_error *error) {
  const oar_plan *plan = &t->context->model->plan;
  const oar_generation *request = t->request;
  OAR_TRY(check_request(&plan->generation, request, error));
  if (!request->receive)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "oar_generation.receive is NULL");
  if (request->max_new_tokens == 0)
    return OAR_OK;
  const oar_entry_point *step = plan->generation.step;
  t->frame = &t->context->frames[step - plan->entry_points];
  t->settings = &plan->generation;
  t->vocabulary = (int32_t)step->outputs[0].info.shape[1];
  /* The last token is never read. */
  t->limit = request->length + request->max_new_tokens - 1;
  OAR_TRY(find_room(t, error));
  number_tokens(t);
  return OAR_OK;
}

static uint64_t fingerprint(const oar_plan *plan, const oar_generation *request) {
  size_t bytes = (size_t)(request->batch * request->length) * sizeof(int64_t);
  const double reals[] = {request->temperature, request->top_p};
  const uint64_t parts[] = {plan->artifact.identity,
                            (uint64_t)request->length,
                            (uint64_t)request->max_new_tokens,
                            (uint64_t)request->top_k,
                            oar_checksum(reals, sizeof reals),
                            oar_checksum(request->input_ids, bytes),
                            request->attention_mask ? oar_checksum(request->attention_mask, bytes)
                                                    : 0};
  return oar_checksum(parts, sizeof parts);
}

static oar_status generate(oar_context *context, const oar_generation *request, oar_error *error) {
  text t = {.context = context, .request = request};
  oar_vote vote = {.topic = OAR_STARTING_A_TEXT, .status = start_text(&t, error)};
  if (vote.status == OAR_OK) {
    vote.fingerprint = fingerprint(&context->model->plan, request);
    vote.number = request->seed;
  }
  OAR_TRY(agree(&t, &vote, error));
  if (request->max_new_tokens == 0)
    return OAR_OK;
  t.seed = vote.number;
  keep_caches_on_device(t.frame, true);
  oar_status status = continue_text(&t, error);
  keep_caches_on_device(t.frame, false);
  return status;
}

oar_status oar_generate(oar_context *context, const oar_generation *request, oar_error *error) {
  if (!context || !request)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the context or the generation is NULL");
  const oar_membership *ranks = &context->model->ranks;
  if (!ranks->job)
    return generate(context, request, error);
  OAR_TRY(oar_job_enter(ranks->job, ranks->timeout, error));
  oar_status status = generate(context, request, error ? error : &(oar_error){0});
  oar_job_exit(ranks->job);
  return status;
}

int64_t oar_model_max_length(const oar_model *model) {
  return model->plan.generation.step ? model->plan.generation.max_length : 0;
}
