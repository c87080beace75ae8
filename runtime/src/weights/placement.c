#include "weights/placement.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "error.h"
#include "weights/assembly.h"
#include "weights/matching.h"

typedef struct placer {
  const oar_plan *plan;
  const oar_driver *driver;
  const oar_device_program *program;
  const oar_checkpoint *checkpoint;
  oar_device_queue *queue;
  /* For each slot. */
  oar_block *blocks;
  /* A parameter on its way to a device that has memory of its own. */
  oar_block staging;
} placer;

oar_status oar_open_weights(const oar_plan *plan, const char *path, oar_checkpoint *checkpoint,
                            oar_error *error) {
  if (path && plan->recipe.parameters.count == 0)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "it has no weights that a checkpoint can replace; load it without any");
  if (path)
    return oar_open_matching(path, &plan->recipe.parameters, checkpoint, error);
  for (size_t i = 0; i < plan->artifact.weight_count; ++i)
    if (!plan->artifact.weights[i].data)
      return oar_fail(error, OAR_INVALID_ARGUMENT,
                      "it was compiled without its weights.\nGive a safetensors file or folder "
                      "with --weights (in Python, weights=).");
  return OAR_OK;
}

static oar_status wait_for_queue(const placer *self, oar_status status, oar_error *error) {
  oar_device_fault fault = {0};
  OAR_TRY(oar_finish_queue(self->driver, self->queue, status, &fault, error));
  return fault.code == 0 ? OAR_OK : oar_explain_fault(self->plan, fault, error);
}

static oar_status place_own_bytes(placer *self, size_t index, oar_error *error) {
  const oar_region *weight = &self->plan->artifact.weights[index];
  oar_block *block = &self->blocks[index];
  if (!self->driver->uses_host_memory)
    return oar_upload(self->driver, self->queue, weight->data, weight->size, block, error);
  block->memory = (void *)weight->data;
  return OAR_OK;
}

static oar_status place_parameter(placer *self, const oar_parameter *parameter,
                                  const oar_form *form, oar_block *block, oar_error *error) {
  if (self->driver->uses_host_memory) {
    OAR_TRY(oar_reserve_on_device(self->driver, block, parameter->size, error));
    return oar_assemble(self->checkpoint, parameter, form, block->memory, error);
  }
  OAR_TRY(oar_reserve_on_host(&self->staging, parameter->size, error));
  OAR_TRY(oar_assemble(self->checkpoint, parameter, form, self->staging.memory, error));
  oar_status status =
      oar_upload(self->driver, self->queue, self->staging.memory, parameter->size, block, error);
  return wait_for_queue(self, status, error);
}

/* Gives a slot its memory and, unless a launch does that, its contents. */
static oar_status fill(placer *self, size_t index, oar_error *error) {
  const oar_slot *slot = &self->plan->recipe.slots[index];
  oar_block *block = &self->blocks[index];
  if (block->memory || slot->size == 0)
    return OAR_OK;
  if (slot->is_computed)
    return oar_reserve_on_device(self->driver, block, slot->size, error);
  const oar_form *form = slot->parameter ? oar_find_form(self->checkpoint, slot->parameter) : NULL;
  return form ? place_parameter(self, slot->parameter, form, block, error)
              : place_own_bytes(self, index, error);
}

static oar_status submit(placer *self, const oar_fixed_launch *step, oar_device_buffer *buffers,
                         oar_error *error) {
  for (size_t i = 0; i < step->slot_count; ++i) {
    size_t index = step->slots[i];
    OAR_TRY(fill(self, index, error));
    buffers[i] =
        (oar_device_buffer){self->blocks[index].memory, 0, self->plan->recipe.slots[index].size};
  }
  if (step->work == 0)
    return OAR_OK;
  oar_device_launch launch = {.struct_size = sizeof launch,
                              .program = self->program,
                              .kernel = step->kernel,
                              .buffers = buffers,
                              .buffer_count = step->slot_count,
                              .scalars = step->scalars,
                              .scalar_count = step->scalar_count,
                              .work = step->work,
                              .grain = step->grain > 1 ? step->grain : 1,
                              .scratch_bytes = step->scratch_bytes};
  oar_device_error cause;
  return oar_device_outcome(self->driver->api->launch(self->queue, &launch, &cause), &cause, error);
}

/* A temporary lives from its first launch to its last, so few are in memory at a time. */
static oar_status run_launch(placer *self, const oar_fixed_launch *step, oar_error *error) {
  oar_device_buffer *buffers = calloc(step->slot_count, sizeof *buffers);
  if (!buffers)
    return oar_fail_to_allocate(error);
  oar_status status = wait_for_queue(self, submit(self, step, buffers, error), error);
  free(buffers);
  for (size_t i = 0; i < step->slot_count; ++i) {
    size_t index = step->slots[i];
    if (index >= self->plan->artifact.weight_count &&
        self->plan->recipe.slots[index].last_use == step)
      oar_release_on_device(self->driver, &self->blocks[index]);
  }
  return status;
}

static oar_status place_all(placer *self, oar_error *error) {
  const oar_artifact *artifact = &self->plan->artifact;
  const oar_recipe *recipe = &self->plan->recipe;
  if (self->checkpoint) {
    /* The checksums have brought in the artifact's own weights, most of which are now of no use. */
    madvise((void *)artifact->file, artifact->file_size, MADV_DONTNEED);
    for (size_t i = 0; i < recipe->launch_count; ++i)
      OAR_TRY(run_launch(self, &recipe->launches[i], error));
  }
  for (size_t i = 0; i < artifact->weight_count; ++i)
    OAR_TRY(self->checkpoint ? fill(self, i, error) : place_own_bytes(self, i, error));
  return OAR_OK;
}

oar_status oar_place_weights(oar_model *model, const oar_checkpoint *checkpoint, oar_error *error) {
  const oar_driver *driver = &model->driver;
  size_t weight_count = model->plan.artifact.weight_count;
  size_t slot_count = checkpoint ? model->plan.recipe.slot_count : weight_count;
  model->weights = calloc(slot_count + 1, sizeof *model->weights);
  if (!model->weights)
    return oar_fail_to_allocate(error);
  placer self = {&model->plan, driver, model->program, checkpoint, NULL, model->weights, {0}};
  if (driver->uses_host_memory && !checkpoint)
    return place_all(&self, error);

  oar_device_error cause;
  OAR_TRY(oar_device_outcome(driver->api->create_queue(driver->device, &self.queue, &cause), &cause,
                             error));
  oar_status status = wait_for_queue(&self, place_all(&self, error), error);
  driver->api->destroy_queue(self.queue);
  for (size_t i = weight_count; i < slot_count; ++i)
    oar_release_on_device(driver, &self.blocks[i]);
  oar_release_on_host(&self.staging);
  return status;
}
