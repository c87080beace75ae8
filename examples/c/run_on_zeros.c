/* Runs any artifact once, on zeros in the shapes that it was compiled with. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <oarlock.h>

static void check(oar_status status, const oar_error *error) {
  if (status != OAR_OK) {
    fprintf(stderr, "%s\n", error->message);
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

int main(int argc, char **argv) {
  if (argc != 2) {
    fputs("usage: run_on_zeros model.oar\n", stderr);
    return 2;
  }
  oar_error error;
  oar_model *model;
  oar_context *context;
  check(oar_model_load(argv[1], NULL, &model, &error), &error);
  check(oar_context_create(model, &context, &error), &error);

  const oar_entry_point *entry = oar_model_entry_point(model, NULL);
  size_t input_count = oar_input_count(entry), output_count = oar_output_count(entry);
  oar_tensor *inputs = zeros(input_count * sizeof *inputs);
  oar_tensor *outputs = zeros(output_count * sizeof *outputs);
  for (size_t i = 0; i < input_count; ++i) {
    const oar_tensor_info *info = oar_input_info(entry, i);
    if (info->optional)
      continue; /* A zeroed oar_tensor leaves the input out. */
    inputs[i].dtype = info->dtype;
    inputs[i].rank = info->rank;
    memcpy(inputs[i].shape, info->example_shape, sizeof inputs[i].shape);
    inputs[i].data = zeros(oar_tensor_bytes(&inputs[i]));
  }

  oar_call call = {.struct_size = sizeof call,
                   .entry_point = entry,
                   .inputs = inputs,
                   .input_count = input_count,
                   .outputs = outputs,
                   .output_count = output_count};
  check(oar_infer_outputs(context, &call, &error), &error);
  for (size_t i = 0; i < output_count; ++i)
    outputs[i].data = zeros(oar_tensor_bytes(&outputs[i]));
  check(oar_run(context, &call, &error), &error);

  for (size_t i = 0; i < output_count; ++i) {
    size_t bytes = oar_tensor_bytes(&outputs[i]);
    printf("%s: %s, %zu bytes", oar_output_info(entry, i)->name, oar_dtype_name(outputs[i].dtype),
           bytes);
    if (outputs[i].dtype == OAR_FLOAT32 && bytes > 0)
      printf(", starting with %g", *(const float *)outputs[i].data);
    printf("\n");
    free(outputs[i].data);
  }

  for (size_t i = 0; i < input_count; ++i)
    free(inputs[i].data);
  free(inputs);
  free(outputs);
  oar_context_free(context);
  oar_model_free(model);
  return 0;
}
