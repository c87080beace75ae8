#include "settings.h"

#include <string.h>

#include "plan.h"
#include "reader.h"

enum { VERSION = 1 };

static bool is_step(const oar_entry_point *entry) {
  if (strcmp(entry->name, "step") != 0 || entry->output_count != 1 ||
      entry->input_count < OAR_STEP_FIRST_CACHE)
    return false;
  for (size_t i = 0; i < entry->input_count; ++i) {
    const oar_tensor_info *info = &entry->inputs[i].info;
    if (i < OAR_STEP_FIRST_CACHE ? info->dtype != OAR_INT64 || info->rank != 2 || info->written
                                 : info->rank == 0)
      return false;
  }
  /* A cache's other sizes follow from the dimensions, so none may be bound from them. */
  for (size_t i = 0; i < entry->dimension_count; ++i)
    if (entry->dimensions[i].input >= OAR_STEP_FIRST_CACHE && entry->dimensions[i].axis > 0)
      return false;
  const oar_tensor_info *logits = &entry->outputs[0].info;
  return logits->dtype == OAR_FLOAT32 && logits->rank == 2 && logits->shape[1] > 0 &&
         logits->shape[1] <= INT32_MAX;
}

static void read_settings(oar_reader *reader, oar_plan *plan) {
  oar_generation_settings *settings = &plan->generation;
  if (oar_read_integer(reader) > VERSION) {
    settings->obstacle = "its section \"generation\" needs a newer runtime";
    return;
  }
  settings->obstacle = oar_read_string(reader);
  settings->max_length = oar_read_integer(reader);
  settings->pad_token = oar_read_integer(reader);
  settings->end_tokens = oar_read_list(reader, sizeof(int64_t), &settings->end_token_count);
  for (size_t i = 0; i < settings->end_token_count; ++i)
    settings->end_tokens[i] = oar_read_integer(reader);
  if (settings->obstacle[0] != '\0')
    return;
  for (size_t i = 0; i < plan->entry_point_count; ++i)
    if (is_step(&plan->entry_points[i]))
      settings->step = &plan->entry_points[i];
  oar_require(reader, settings->step != NULL, "it has no entry point to generate with");
  oar_require(reader, settings->max_length > 0 && settings->max_length <= INT32_MAX,
              "its maximum length is out of range");
}

oar_status oar_read_generation_settings(oar_plan *plan, oar_error *error) {
  oar_artifact *artifact = &plan->artifact;
  plan->generation.obstacle = "only a causal language model can, and only if it is compiled from "
                              "its Hub id or folder without dynamic_shapes";
  const oar_region *section = oar_find_section(artifact, "generation");
  if (!section)
    return OAR_OK;
  oar_reader reader = oar_region_reader(artifact, section, error);
  read_settings(&reader, plan);
  return reader.status;
}

bool oar_is_end_token(const oar_generation_settings *settings, int64_t token) {
  for (size_t i = 0; i < settings->end_token_count; ++i)
    if (settings->end_tokens[i] == token)
      return true;
  return false;
}
