/* Makes the caller's tensors what kernels assume: dense, aligned, apart, and on the device. */

#ifndef OAR_ARGUMENTS_H
#define OAR_ARGUMENTS_H

#include "driver.h"
#include "layout.h"
#include "plan.h"

typedef struct oar_argument {
  const oar_tensor *tensor;
  const oar_tensor_spec *spec;
  bool is_output;
  size_t bytes;
  /* Empty when the tensor is empty or left out. */
  oar_extent extent;
  /* The caller's elements are in the device's memory. */
  bool is_borrowed;
  /* A cache, whose elements stay in `on_device`, or in `staging` if only the host uses them. */
  bool is_resident;
  /* The dense elements are not the caller's, but in `staging`, or in `on_device` if borrowed. */
  bool is_staged;
  oar_block staging;
  /* Used by a device with memory of its own, and for a resident tensor. */
  oar_block on_device;
  /* What each side's kernels get. */
  void *memory[OAR_SIDE_COUNT];
} oar_argument;

/* Kept from call to call, for the sake of its blocks. */
typedef struct oar_arguments {
  /* The inputs, then the outputs. */
  oar_argument *items;
  size_t count;
  oar_block overlap_marks;
} oar_arguments;

oar_status oar_arguments_create(const oar_entry_point *entry, oar_arguments *arguments,
                                oar_error *error);
void oar_arguments_destroy(const oar_driver *driver, oar_arguments *arguments);

/* The stages of a call, in order. The inputs' shapes have been checked against `values`. */
oar_status oar_arguments_accept(oar_arguments *arguments, const oar_driver *driver,
                                const oar_call *call, const int64_t *values, oar_error *error);
oar_status oar_arguments_send(oar_arguments *arguments, const oar_driver *driver,
                              oar_device_queue *queue, oar_error *error);
oar_status oar_arguments_fetch(const oar_arguments *arguments, const oar_driver *driver,
                               oar_device_queue *queue, oar_error *error);
/* Once the queue has finished. */
void oar_arguments_write_back(const oar_arguments *arguments);

#endif
