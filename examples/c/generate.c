/* Continues the token ids on the command line, and prints each new one as it comes. */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "oarlock.h"

static bool print_token(void *stream, const int64_t *tokens) {
  return fprintf(stream, "%" PRId64 "\n", tokens[0]) > 0 && fflush(stream) == 0;
}

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: generate MODEL.oar TOKEN...\n");
    return 2;
  }
  int length = argc - 2;
  int64_t *prompt = calloc((size_t)length, sizeof *prompt);
  for (int i = 0; prompt && i < length; ++i)
    prompt[i] = strtoll(argv[i + 2], NULL, 10);
  oar_generation generation = {.struct_size = sizeof generation,
                               .input_ids = prompt,
                               .batch = 1,
                               .length = length,
                               .max_new_tokens = 16,
                               .receive = print_token,
                               .user_data = stdout};

  oar_error error;
  oar_model *model = NULL;
  oar_context *context = NULL;
  bool succeeded = oar_model_load(argv[1], NULL, &model, &error) == OAR_OK &&
                   oar_context_create(model, &context, &error) == OAR_OK &&
                   oar_generate(context, &generation, &error) == OAR_OK;
  if (!succeeded)
    fprintf(stderr, "error: %s\n", error.message);
  oar_context_free(context);
  oar_model_free(model);
  free(prompt);
  return !succeeded;
}
