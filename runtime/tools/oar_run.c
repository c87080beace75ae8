/* oar-run: runs an artifact with no Python in the process. */

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "error.h"
#include "npz.h"
#include "ranks/job.h"
#include "summary.h"

enum { EXIT_REFUSED = 1, EXIT_USAGE = 2, MAX_THREADS = 1024, MAX_COUNT = 100 * 1000 * 1000 };

static const char USAGE[] =
    "usage: oar-run model.oar [--inputs in.npz] [--outputs out.npz] [--weights PATH]\n"
    "                         [--device D] [--threads N] [--repeat N] [--timeout N]\n";

static const char HELP[] =
    "\n"
    "Runs an Oarlock artifact. It holds machine code, so run only one that you trust.\n"
    "\n"
    "  --inputs FILE   the inputs by name, as numpy.savez writes them\n"
    "  --outputs FILE  write the outputs by name; otherwise a line about each is printed\n"
    "  --weights PATH  a safetensors file or folder to use for the artifact's weights\n"
    "  --device D      a device such as cuda:1, or a plug-in's path such as ./libnpu_device.so\n"
    "  --threads N     the most threads to use (default: one for each available core)\n"
    "  --repeat N      make the call N times, and print how long one takes\n"
    "  --timeout N     the most seconds that a rank waits for the others (default: 60)\n"
    "  -h, --help      print this and exit\n"
    "\n"
    "Start a sharded artifact with mpiexec. Only rank 0 prints and writes.\n";

typedef struct request {
  const char *model;
  const char *inputs;
  const char *outputs;
  const char *weights;
  const char *device;
  int threads;
  /* 0 means one call, not timed. */
  int repeat;
  int timeout;
} request;

/* All that a run owns. */
typedef struct resources {
  oar_model *model;
  oar_context *context;
  npz_inputs input_file;
  oar_tensor *inputs;
  oar_tensor *outputs;
  size_t output_count;
  double *milliseconds;
} resources;

static _Noreturn void exit_with_usage(void) {
  fputs(USAGE, stderr);
  exit(EXIT_USAGE);
}

static int parse_count(const char *option, const char *text, int most) {
  char *end;
  long count = strtol(text, &end, 10);
  if (*end || count < 1 || count > most) {
    fprintf(stderr, "oar-run: %s takes an integer from 1 to %d, not '%s'\n", option, most, text);
    exit_with_usage();
  }
  return (int)count;
}

/* getopt_long takes them, but one would stop working when a later release adds an option. */
static void refuse_abbreviation(char **arguments, const struct option *found) {
  const char *word = arguments[optind - (optarg == arguments[optind - 1] ? 2 : 1)];
  int length = (int)strcspn(word, "=");
  if ((size_t)length != strlen("--") + strlen(found->name)) {
    fprintf(stderr, "oar-run: unrecognized option '%.*s'; write --%s\n", length, word, found->name);
    exit_with_usage();
  }
}

static request parse_arguments(int count, char **arguments) {
  static const struct option OPTIONS[] = {
      {"inputs", required_argument, NULL, 'i'},
      {"outputs", required_argument, NULL, 'o'},
      {"threads", required_argument, NULL, 't'},
      {"repeat", required_argument, NULL, 'r'},
      {"weights", required_argument, NULL, 'w'},
      {"timeout", required_argument, NULL, 'T'},
      {"device", required_argument, NULL, 'd'},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  request parsed = {0};
  for (int option, index = -1; (option = getopt_long(count, arguments, "h", OPTIONS, &index)) != -1;
       index = -1) {
    if (index >= 0)
      refuse_abbreviation(arguments, &OPTIONS[index]);
    switch (option) {
    case 'i':
      parsed.inputs = optarg;
      break;
    case 'o':
      parsed.outputs = optarg;
      break;
    case 'w':
      parsed.weights = optarg;
      break;
    case 'd':
      parsed.device = optarg;
      break;
    case 't':
      parsed.threads = parse_count("--threads", optarg, MAX_THREADS);
      break;
    case 'r':
      parsed.repeat = parse_count("--repeat", optarg, MAX_COUNT);
      break;
    case 'T':
      parsed.timeout = parse_count("--timeout", optarg, MAX_COUNT);
      break;
    case 'h':
      printf("%s%s", USAGE, HELP);
      exit(EXIT_SUCCESS);
    default:
      exit_with_usage();
    }
  }
  if (optind != count - 1) {
    fputs("oar-run: name one artifact\n", stderr);
    exit_with_usage();
  }
  parsed.model = arguments[optind];
  return parsed;
}

static oar_status prepare_call(const request *wanted, resources *owned, oar_call *call,
                               oar_error *error) {
  const oar_entry_point *entry = oar_model_entry_point(owned->model, NULL);
  owned->inputs = calloc(oar_input_count(entry) + 1, sizeof *owned->inputs);
  owned->outputs = calloc(oar_output_count(entry) + 1, sizeof *owned->outputs);
  if (!owned->inputs || !owned->outputs)
    return oar_fail_to_allocate(error);
  owned->output_count = oar_output_count(entry);
  *call = (oar_call){.struct_size = sizeof *call,
                     .entry_point = entry,
                     .inputs = owned->inputs,
                     .input_count = oar_input_count(entry),
                     .outputs = owned->outputs,
                     .output_count = owned->output_count};

  if (wanted->inputs)
    OAR_TRY(npz_read_inputs(wanted->inputs, entry, &owned->input_file, owned->inputs, error));
  for (size_t i = 0; i < call->input_count && !wanted->inputs; ++i)
    if (!oar_input_info(entry, i)->optional)
      return oar_fail(error, OAR_INVALID_ARGUMENT, "input '%s' is missing; pass it with --inputs",
                      oar_input_info(entry, i)->name);

  OAR_TRY(oar_infer_outputs(owned->context, call, error));
  for (size_t i = 0; i < call->output_count; ++i) {
    /* Whole cache lines, and never none. */
    size_t bytes = (oar_tensor_bytes(&owned->outputs[i]) / 64 + 1) * 64;
    owned->outputs[i].data = aligned_alloc(64, bytes);
    if (!owned->outputs[i].data)
      return oar_fail_to_allocate(error);
  }
  return OAR_OK;
}

static double now_in_milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

static int compare_doubles(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static oar_status time_calls(int repeat, resources *owned, const oar_call *call, oar_error *error) {
  double *times = owned->milliseconds = calloc((size_t)repeat, sizeof *times);
  if (!times)
    return oar_fail_to_allocate(error);
  for (int i = 0; i < repeat; ++i) {
    double start = now_in_milliseconds();
    OAR_TRY(oar_run(owned->context, call, error));
    times[i] = now_in_milliseconds() - start;
  }
  double first = times[0];
  qsort(times, (size_t)repeat, sizeof *times, compare_doubles);
  if (oar_model_rank(owned->model) == 0)
    printf("%d calls: median %.4g ms, best %.4g ms, first %.4g ms\n", repeat, times[repeat / 2],
           times[0], first);
  return OAR_OK;
}

static oar_status run(const request *wanted, resources *owned, oar_error *error) {
  oar_load_options options = {.struct_size = sizeof options,
                              .device = wanted->device,
                              .threads = wanted->threads,
                              .weights = wanted->weights,
                              .timeout = wanted->timeout};
  oar_call call;
  OAR_TRY(oar_model_load(wanted->model, &options, &owned->model, error));
  OAR_TRY(oar_context_create(owned->model, &owned->context, error));
  OAR_TRY(prepare_call(wanted, owned, &call, error));
  OAR_TRY(wanted->repeat ? time_calls(wanted->repeat, owned, &call, error)
                         : oar_run(owned->context, &call, error));
  if (oar_model_rank(owned->model) != 0)
    return OAR_OK;
  if (wanted->outputs)
    OAR_TRY(npz_write_outputs(wanted->outputs, call.entry_point, call.outputs, error));
  for (size_t i = 0; i < call.output_count && !wanted->outputs; ++i)
    print_summary(oar_output_info(call.entry_point, i)->name, &call.outputs[i]);
  if (fflush(stdout) != 0)
    return oar_fail(error, OAR_IO_ERROR, "cannot write to standard output");
  return OAR_OK;
}

static void release(resources *owned) {
  for (size_t i = 0; i < owned->output_count; ++i)
    free(owned->outputs[i].data);
  free(owned->outputs);
  free(owned->inputs);
  free(owned->milliseconds);
  npz_close_inputs(&owned->input_file);
  oar_context_free(owned->context);
  oar_model_free(owned->model);
}

int main(int count, char **arguments) {
  request wanted = parse_arguments(count, arguments);
  resources owned = {0};
  oar_error error;
  oar_status status = run(&wanted, &owned, &error);
  release(&owned);
  if (status != OAR_OK && !oar_leave_to_first_rank(error.message))
    fprintf(stderr, "oar-run: %s\n", error.message);
  return status == OAR_OK ? EXIT_SUCCESS : EXIT_REFUSED;
}
