/* The chip behind Oarlock's device ABI. Each command runs at once, which keeps them in order. */

#include "chip.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(status, ...) (snprintf(error->message, sizeof error->message, __VA_ARGS__), status)

/* As encode.py writes it. */
typedef struct kernel {
  char name[64];
  uint64_t length;
  instruction code[];
} kernel;

struct oar_device {
  char unused;
};

struct oar_device_program {
  char *image;
  const kernel *kernels[];
};

/* Each queue has a core of its own. */
struct oar_device_queue {
  core core;
};

static oar_device_status open_device(const oar_device_options *options, oar_device **device,
                                     oar_device_error *error) {
  static oar_device only;
  *device = &only;
  return OAR_DEVICE_OK;
}

static void close_device(oar_device *device) {}

static const kernel *find_kernel(const char *image, size_t size, const char *name) {
  for (size_t at = 0; size - at >= sizeof(kernel);) {
    const kernel *found = (const kernel *)(image + at);
    at += sizeof(kernel);
    if (found->length > (size - at) / sizeof(instruction))
      break;
    if (strncmp(found->name, name, sizeof found->name) == 0)
      return found;
    at += found->length * sizeof(instruction);
  }
  return NULL;
}

static void unload_program(oar_device *device, oar_device_program *program) {
  if (program)
    free(program->image);
  free(program);
}

static oar_device_status load_program(oar_device *device, const oar_device_code *code,
                                      oar_device_program **loaded, oar_device_error *error) {
  if (strcmp(code->architecture, "npu1") != 0)
    return FAIL(OAR_DEVICE_UNSUPPORTED, "the chip runs npu1, not %s", code->architecture);
  if (code->feature_count)
    return FAIL(OAR_DEVICE_UNSUPPORTED, "the chip lacks %s", code->features[0]);
  oar_device_program *program = malloc(sizeof *program + code->symbol_count * sizeof(kernel *));
  if (!program || !(program->image = malloc(code->size + 1))) {
    unload_program(device, program);
    return FAIL(OAR_DEVICE_OUT_OF_MEMORY, "no memory for %zu bytes of code", code->size);
  }
  if (code->size)
    memcpy(program->image, code->data, code->size);
  for (size_t i = 0; i < code->symbol_count; i++)
    if (!(program->kernels[i] = find_kernel(program->image, code->size, code->symbols[i]))) {
      unload_program(device, program);
      return FAIL(OAR_DEVICE_FAILED, "the code has no whole kernel named %s", code->symbols[i]);
    }
  *loaded = program;
  return OAR_DEVICE_OK;
}

static oar_device_status allocate(oar_device *device, size_t size, void **memory,
                                  oar_device_error *error) {
  *memory = size <= SIZE_MAX - 63 ? aligned_alloc(64, (size + 63) / 64 * 64) : NULL;
  if (!*memory)
    return FAIL(OAR_DEVICE_OUT_OF_MEMORY, "the chip has no room for %zu bytes", size);
  return OAR_DEVICE_OK;
}

static void deallocate(oar_device *device, void *memory) { free(memory); }

static oar_device_status create_queue(oar_device *device, oar_device_queue **queue,
                                      oar_device_error *error) {
  *queue = malloc(sizeof **queue);
  return *queue ? OAR_DEVICE_OK : FAIL(OAR_DEVICE_OUT_OF_MEMORY, "no memory for a queue");
}

static void destroy_queue(oar_device_queue *queue) { free(queue); }

static oar_device_status launch(oar_device_queue *queue, const oar_device_launch *launch,
                                oar_device_error *error) {
  const kernel *kernel = launch->program->kernels[launch->kernel];
  size_t last = run_kernel(&queue->core, kernel->code, kernel->length, launch);
  if (queue->core.violation)
    return FAIL(OAR_DEVICE_FAILED, "%.64s, instruction %zu: %s", kernel->name, last,
                queue->core.violation);
  return OAR_DEVICE_OK;
}

static char *bytes_of(const oar_device_buffer *buffer) {
  return (char *)buffer->memory + buffer->offset;
}

static oar_device_status copy(oar_device_queue *queue, const oar_device_buffer *source,
                              const oar_device_buffer *destination, oar_device_error *error) {
  memmove(bytes_of(destination), bytes_of(source), source->size);
  return OAR_DEVICE_OK;
}

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  memcpy(bytes_of(destination), source, destination->size);
  return OAR_DEVICE_OK;
}

static oar_device_status download(oar_device_queue *queue, const oar_device_buffer *source,
                                  void *destination, oar_device_error *error) {
  memcpy(destination, bytes_of(source), source->size);
  return OAR_DEVICE_OK;
}

/* No op that the chip takes has a check that can fail. */
static oar_device_status synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                     oar_device_error *error) {
  *fault = (oar_device_fault){0};
  return OAR_DEVICE_OK;
}

const oar_device_api *oar_device_plugin(void) {
  static const oar_device_api table = {
      .struct_size = sizeof table,
      .abi_major = OAR_DEVICE_ABI_MAJOR,
      .abi_minor = OAR_DEVICE_ABI_MINOR,
      .name = "npu",
      .open = open_device,
      .close = close_device,
      .load_program = load_program,
      .unload_program = unload_program,
      .allocate = allocate,
      .deallocate = deallocate,
      .create_queue = create_queue,
      .destroy_queue = destroy_queue,
      .launch = launch,
      .copy = copy,
      .upload = upload,
      .download = download,
      .synchronize = synchronize,
  };
  return &table;
}
