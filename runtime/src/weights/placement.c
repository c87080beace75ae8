#include "weights/placement.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "error.h"
#include "weights/assembly.h"
#include "weights/matching.h"

/* One for each side. */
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
  oar_side side;
  /* NULL unless something falls back. */
  struct placer *other;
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

static oar_status bring_from_other_side(placer *self, size_t index, oar_error *error) {
  const placer *device = self->side == OAR_ON_DEVICE ? self : self->other;
  oar_device_buffer buffer = {device->blocks[index].memory, 0,
                              self->plan->recipe.slots[index].size};
  void *on_host = device->other->blocks[index].memory;
  const oar_device_api *api = device->driver->api;
  oar_device_error cause;
  oar_device_status status = device == self
                                 ? api->upload(device->queue, on_host, &buffer, &cause)
                                 : api->download(device->queue, &buffer, on_host, &cause);
  return wait_for_queue(device, oar_device_outcome(status, &cause, error), error);
}

/* Gives a slot its memory and, unless a launch does that, its contents. */
static oar_status fill(placer *self, size_t index, oar_error *error) {
  const oar_slot *slot = &self->plan->recipe.slots[index];
  oar_block *block = &self->blocks[index];
  if (block->memory || slot->size == 0)
    return OAR_OK;
  if (slot->is_computed) {
    OAR_TRY(oar_reserve_on_device(self->driver, block, slot->size, error));
    bool is_elsewhere = self->other && self->other->blocks[index].memory;
    return is_elsewhere ? bring_from_other_side(self, index, error) : OAR_OK;
  }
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
                              .kernel = oar_number_on_side(&self->plan->fallback, step->kernel),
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
        self->plan->recipe.slots[index].last_use == step) {
      oar_release_on_device(self->driver, &self->blocks[index]);
      if (self->other)
        oar_release_on_device(self->other->driver, &self->other->blocks[index]);
    }
  }
  return status;
}

static bool is_wanted(const placer *self, size_t slot) {
  const oar_plan *plan = self->plan;
  return slot < plan->artifact.weight_count && plan->fallback.weights[slot].has[self->side];
}

static oar_status place_all(placer *sides, oar_side side_count, oar_error *error) {
  const oar_plan *plan = sides->plan;
  if (sides->checkpoint) {
    /* The checksums have brought in the artifact's own weights, most of which are now of no use. */
    madvise((void *)plan->artifact.file, plan->artifact.file_size, MADV_DONTNEED);
    for (size_t i = 0; i < plan->recipe.launch_count; ++i) {
      const oar_fixed_launch *step = &plan->recipe.launches[i];
      OAR_TRY(run_launch(&sides[oar_side_of_kernel(&plan->fallback, step->kernel)], step, error));
    }
  }
  for (placer *self = sides; self < sides + side_count; ++self)
    for (size_t i = 0; i < plan->artifact.weight_count; ++i)
      if (is_wanted(self, i))
        OAR_TRY(self->checkpoint ? fill(self, i, error) : place_own_bytes(self, i, error));
  return OAR_OK;
}

static oar_status start(placer *self, oar_model *model, size_t slot_count, oar_error *error) {
  self->driver = oar_driver_on(model, self->side);
  self->program = model->programs[self->side];
  self->blocks = model->weights[self->side] = calloc(slot_count + 1, sizeof *self->blocks);
  if (!self->blocks)
    return oar_fail_to_allocate(error);
  bool is_in_place = self->driver->uses_host_memory && !self->checkpoint;
  return is_in_place ? OAR_OK : oar_create_queue(self->driver, &self->queue, error);
}

static oar_status finish(placer *self, size_t slot_count, oar_status status, oar_error *error) {
  if (self->queue) {
    status = wait_for_queue(self, status, error);
    self->driver->api->destroy_queue(self->queue);
  }
  for (size_t i = 0; self->blocks && i < slot_count; ++i)
    if (!is_wanted(self, i))
      oar_release_on_device(self->driver, &self->blocks[i]);
  oar_release_on_host(&self->staging);
  return status;
}

oar_status oar_place_weights(oar_model *model, const oar_checkpoint *checkpoint, oar_error *error) {
  const oar_plan *plan = &model->plan;
  size_t slot_count = checkpoint ? plan->recipe.slot_count : plan->artifact.weight_count;
  oar_side side_count = oar_side_count(model);
  placer sides[OAR_SIDE_COUNT];
  oar_status status = OAR_OK;
  for (oar_side side = 0; side < side_count; ++side) {
    placer *other = side_count > 1 ? &sides[!side] : NULL;
    sides[side] = (placer){.plan = plan, .checkpoint = checkpoint, .side = side, .other = other};
    if (status == OAR_OK)
      status = start(&sides[side], model, slot_count, error);
  }
  if (status == OAR_OK)
    status = place_all(sides, side_count, error);
  for (oar_side side = 0; side < side_count; ++side)
    status = finish(&sides[side], slot_count, status, error);
  return status;
}
