/* Trains on a batch of ones with a falling learning rate, and then takes the weights. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <oarlock.h>

static oar_error error;

static void check(oar_status status) {
  if (status != OAR_OK) {
    fprintf(stderr, "%s\n", error.message);
    exit(1);
  }
}

static void *zeros(size_t bytes) {
  void *memory = calloc(bytes + 1, 1);
  if (!memory) {
    perror("calloc");
    exit(1);
  }
  return memory;
}

static oar_tensor new_tensor(const oar_tensor_info *info) {
  oar_tensor tensor = {.dtype = info->dtype, .rank = info->rank};
  memcpy(tensor.shape, info->example_shape, sizeof tensor.shape);
  tensor.data = zeros(oar_tensor_bytes(&tensor));
  return tensor;
}

/* A real program reads its next batch here. */
static void fill_with_ones(const oar_tensor *input) {
  size_t bytes = oar_tensor_bytes(input);
  for (size_t i = 0; input->dtype == OAR_FLOAT32 && i < bytes / sizeof(float); ++i)
    ((float *)input->data)[i] = 1;
  for (size_t i = 0; input->dtype == OAR_INT64 && i < bytes / sizeof(int64_t); ++i)
    ((int64_t *)input->data)[i] = 1;
}

static void train(const oar_model *model, oar_context *context, int steps, float peak_rate) {
  const oar_entry_point *entry = oar_model_entry_point(model, NULL);
  size_t input_count = oar_input_count(entry);
  oar_tensor *inputs = zeros(input_count * sizeof *inputs);
  for (size_t i = 0; i < input_count; ++i)
    inputs[i] = new_tensor(oar_input_info(entry, i));
  /* The loss, and the gradients' norm. If that is not finite, the step was skipped. */
  oar_tensor outputs[] = {new_tensor(oar_output_info(entry, 0)),
                          new_tensor(oar_output_info(entry, 1))};
  oar_call call = {.struct_size = sizeof call,
                   .inputs = inputs,
                   .input_count = input_count,
                   .outputs = outputs,
                   .output_count = 2};

  for (int done = 0; done < steps; ++done) {
    float rate = peak_rate * (1 - (float)done / (float)steps);
    oar_tensor scalar = {.data = &rate, .dtype = OAR_FLOAT32};
    check(oar_write_state(context, "#learning_rate", &scalar, &error));
    for (size_t i = 0; i < input_count; ++i)
      fill_with_ones(&inputs[i]);
    check(oar_run(context, &call, &error));
    const void *loss = outputs[0].data;
    printf("step %d: loss %g\n", done + 1,
           outputs[0].dtype == OAR_FLOAT64 ? *(const double *)loss : *(const float *)loss);
  }

  for (size_t i = 0; i < input_count; ++i)
    free(inputs[i].data);
  free(inputs);
  free(outputs[0].data);
  free(outputs[1].data);
}

static void show_weights(const oar_model *model, oar_context *context) {
  for (size_t i = 0; i < oar_state_count(model); ++i) {
    const oar_tensor_info *info = oar_state_info(model, i);
    /* The names with a '#' are the optimizer's. */
    if (strchr(info->name, '#') || info->dtype != OAR_FLOAT32)
      continue;
    oar_tensor weight = new_tensor(info);
    check(oar_read_state(context, info->name, &weight, &error));
    if (oar_tensor_bytes(&weight) > 0)
      printf("%s starts with %g\n", info->name, *(const float *)weight.data);
    free(weight.data);
  }
}

int main(int argc, char **argv) {
  if (argc != 4) {
    fputs("usage: train step.oar STEPS LEARNING_RATE\n", stderr);
    return 2;
  }
  oar_model *model;
  oar_context *context;
  size_t size;
  check(oar_model_load(argv[1], NULL, &model, &error));
  if (!oar_model_section(model, "training", &size)) {
    fprintf(stderr, "%s was compiled without an optimizer\n", argv[1]);
    return 1;
  }
  check(oar_context_create(model, &context, &error));
  train(model, context, atoi(argv[2]), strtof(argv[3], NULL));
  show_weights(model, context);
  oar_context_free(context);
  oar_model_free(model);
  return 0;
}
