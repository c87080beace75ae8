/* Oarlock's runtime, for applications: load an artifact and run it.
 *
 * An artifact holds machine code, so trust it as you would a shared library.
 *
 * A model is immutable, and any number of threads may share it. A context holds what a call
 * changes, and one thread uses it at a time. A struct that starts with `struct_size` may gain
 * fields at its end in a later release; the others never change. */

#ifndef OARLOCK_H
#define OARLOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OAR_API __attribute__((visibility("default")))

/* Errors */

typedef enum oar_status {
  OAR_OK = 0,
  OAR_INVALID_ARGUMENT = 1,
  OAR_IO_ERROR = 2,
  /* The file is not an artifact, or is truncated or damaged. */
  OAR_INVALID_ARTIFACT = 3,
  /* The artifact needs a newer runtime, another processor or another device. */
  OAR_UNSUPPORTED = 4,
  OAR_OUT_OF_MEMORY = 5,
  /* A kernel met an index out of range, an integer division by zero, or a weight that must be
   * finite and is not; or logits are NaN. */
  OAR_CHECK_FAILED = 6,
  OAR_DEVICE_ERROR = 7,
  /* Another rank of a sharded model has died, hung or left. The process should exit. */
  OAR_JOB_FAILED = 8,
  /* A checksum shows that the hardware has miscomputed. No state has changed, so the call may be
   * made again. Only an artifact that is compiled to detect corruption gives this or the next. */
  OAR_CORRUPT_RESULT = 9,
  /* The same, but the state may be damaged. Restore a checkpoint. */
  OAR_CORRUPT_STATE = 10,
} oar_status;

/* Receives the cause of any status but OAR_OK. Every function accepts NULL in its place. */
typedef struct oar_error {
  char message[1024];
} oar_error;

/* Tensors */

typedef enum oar_dtype {
  /* Marks an input that is left out. */
  OAR_DTYPE_NONE = 0,
  OAR_BOOL = 1,
  OAR_UINT8 = 2,
  OAR_INT8 = 3,
  OAR_UINT16 = 4,
  OAR_INT16 = 5,
  OAR_UINT32 = 6,
  OAR_INT32 = 7,
  OAR_UINT64 = 8,
  OAR_INT64 = 9,
  OAR_FLOAT16 = 10,
  OAR_BFLOAT16 = 11,
  OAR_FLOAT32 = 12,
  OAR_FLOAT64 = 13,
  OAR_FLOAT8_E4M3FN = 14,
  OAR_FLOAT8_E5M2 = 15,
  OAR_FLOAT8_E8M0FNU = 16,
  /* A byte for each element: the code is its low four bits, and the others are zero. */
  OAR_FLOAT4_E2M1FN = 17,
  /* The real part and then the imaginary, each a float32 or a float64. */
  OAR_COMPLEX64 = 18,
  OAR_COMPLEX128 = 19,
} oar_dtype;

#define OAR_MAX_RANK 16

/* A view of the caller's memory. */
typedef struct oar_tensor {
  void *data;
  oar_dtype dtype;
  int32_t rank;
  int64_t shape[OAR_MAX_RANK];
  /* `rank` distances in bytes, of any sign; NULL means dense and row-major. */
  const int64_t *strides;
  /* `data` is an address in the memory of the model's GPU, not of the host. */
  bool on_device;
} oar_tensor;

/* NumPy's or ml_dtypes' name for the dtype, or NULL if it is not one. */
OAR_API const char *oar_dtype_name(oar_dtype dtype);

/* The size of a dense tensor of this dtype and shape, or SIZE_MAX if there can be none. */
OAR_API size_t oar_tensor_bytes(const oar_tensor *tensor);

/* Models */

typedef struct oar_model oar_model;

typedef struct oar_load_options {
  size_t struct_size;
  /* A built-in device's name, or a plug-in's path with a slash in it. NULL follows the artifact.
   * A colon and a number choose one of several: "cuda:1" is the second GPU. */
  const char *device;
  /* The most threads that one call uses, the caller included. 0 means one per available core. */
  int32_t threads;
  /* A safetensors file or folder, whose tensors take the place of the artifact's weights by name.
   * It is read while loading and, if the model has state, while a context is created. NULL keeps
   * the artifact's own, if it has them. */
  const char *weights;
  /* The longest that a rank of a sharded model waits for the others, in seconds. 0 means 60. */
  double timeout;
} oar_load_options;

/* Maps the file, verifies all of it and loads its code. `options` may be NULL. The file may be
 * replaced or removed while the model lives, but not changed in place.
 *
 * A sharded artifact needs an MPI job of its mesh's size. Every rank must then load it, run it and
 * generate from it in the same order and with the same inputs. Those calls fail on all ranks or on
 * none, and within a process they take turns. */
OAR_API oar_status oar_model_load(const char *path, const oar_load_options *options,
                                  oar_model **model, oar_error *error);

/* Free the model's contexts first. Whatever the model has returned ends with it. Accepts NULL. */
OAR_API void oar_model_free(oar_model *model);

/* Whether calls change state that later calls in the same context see. */
OAR_API bool oar_model_has_state(const oar_model *model);

/* Which of a sharded model's processes this is, counted from 0. Of any other model, 0. */
OAR_API int32_t oar_model_rank(const oar_model *model);

/* The bytes of an optional section, or NULL if the artifact has none of this name. */
OAR_API const void *oar_model_section(const oar_model *model, const char *name, size_t *size);

/* Entry points */

typedef struct oar_entry_point oar_entry_point;

typedef struct oar_tensor_info {
  size_t struct_size;
  const char *name;
  oar_dtype dtype;
  int32_t rank;
  /* -1 for a size that changes from call to call. */
  int64_t shape[OAR_MAX_RANK];
  /* For each such size, its name or its formula; NULL for the others. */
  const char *dynamic_sizes[OAR_MAX_RANK];
  /* The shape that the model was compiled with. */
  int64_t example_shape[OAR_MAX_RANK];
  /* The input has a default, and may be left out. */
  bool optional;
  /* The model writes to the input. */
  bool written;
} oar_tensor_info;

/* NULL for `name` gives the first entry point, the plain call. An unknown name gives NULL. */
OAR_API const oar_entry_point *oar_model_entry_point(const oar_model *model, const char *name);

OAR_API size_t oar_input_count(const oar_entry_point *entry_point);
OAR_API size_t oar_output_count(const oar_entry_point *entry_point);

/* NULL when `index` is out of range. */
OAR_API const oar_tensor_info *oar_input_info(const oar_entry_point *entry_point, size_t index);
OAR_API const oar_tensor_info *oar_output_info(const oar_entry_point *entry_point, size_t index);

/* Calls */

typedef struct oar_context oar_context;

OAR_API oar_status oar_context_create(const oar_model *model, oar_context **context,
                                      oar_error *error);

/* Accepts NULL. */
OAR_API void oar_context_free(oar_context *context);

/* Of a training step with a memory limit: the variant of its plan that the last call took, or that
 * loading chose. 0 is the fastest, and the only one that any other model has. */
OAR_API int32_t oar_context_variant(const oar_context *context);

/* The first field of each optional request that a call carries. An unknown type is refused. */
typedef struct oar_extension {
  size_t struct_size;
  uint32_t type;
  const struct oar_extension *next;
} oar_extension;

#define OAR_EXTENSION_PROFILE 1

/* Once the call has succeeded, `report` receives each launch that had work to do, in order.
 * It receives each collective too, with its kind for `kernel`. */
typedef struct oar_profile {
  oar_extension extension;
  void (*report)(void *user_data, const char *kernel, const char *label, double seconds);
  void *user_data;
} oar_profile;

typedef struct oar_call {
  size_t struct_size;
  const oar_extension *extensions;
  /* NULL means the plain call. */
  const oar_entry_point *entry_point;
  /* All inputs, in the entry point's order, with any strides and alignment. */
  const oar_tensor *inputs;
  size_t input_count;
  /* All outputs, in order: dense, and aligned to their elements. */
  oar_tensor *outputs;
  size_t output_count;
} oar_call;

/* Checks the inputs' dtypes and shapes, and sets each output's dtype, rank, shape and strides.
 * It neither reads nor sets any `data` or `on_device`. */
OAR_API oar_status oar_infer_outputs(oar_context *context, const oar_call *call, oar_error *error);

/* Runs the call to its end. After a failure the outputs hold nothing of use, and the context can
 * run again. A call like an earlier one in its context allocates nothing. */
OAR_API oar_status oar_run(oar_context *context, const oar_call *call, oar_error *error);

/* State */

OAR_API size_t oar_state_count(const oar_model *model);

/* NULL when `index` is out of range. A state has the name of a parameter or buffer of the source
 * model, unless the compiler made it: then the name has a '#', as "#learning_rate" does. */
OAR_API const oar_tensor_info *oar_state_info(const oar_model *model, size_t index);

/* These copy all of a state, on any device. The tensor has the state's dtype and shape, and is in
 * the host's memory, dense, and aligned to its elements. Of a sharded model they reach only this
 * rank's state, and wait for no other rank. */
OAR_API oar_status oar_read_state(oar_context *context, const char *name,
                                  const oar_tensor *destination, oar_error *error);
OAR_API oar_status oar_write_state(oar_context *context, const char *name, const oar_tensor *source,
                                   oar_error *error);

/* Generation */

/* The most tokens in a prompt and its continuation, or 0 if the model cannot generate. */
OAR_API int64_t oar_model_max_length(const oar_model *model);

/* With the fields for sampling zeroed, each token is the likeliest. */
typedef struct oar_generation {
  size_t struct_size;
  /* [batch, length], dense and in the host's memory. Shorter prompts are padded on the left. */
  const int64_t *input_ids;
  /* Of the same shape: 0 for padding, 1 for a token. NULL hides the model's padding token, unless
   * that also ends texts. */
  const int64_t *attention_mask;
  int64_t batch;
  int64_t length;
  int64_t max_new_tokens;
  /* Above 0, tokens are drawn at random, from the logits divided by it. */
  double temperature;
  /* Only the k likeliest are drawn from, and of those the fewest that hold the share `top_p` of
   * their probability. 0 sets no limit. */
  int64_t top_k;
  double top_p;
  uint64_t seed;
  /* Receives the next token of each of the `batch` rows, as soon as they are chosen. A row that has
   * ended gets padding. Return false to stop. It must not use the context. */
  bool (*receive)(void *user_data, const int64_t *tokens);
  void *user_data;
} oar_generation;

/* Continues the prompts until each has had an end token, or `max_new_tokens`. The cache is the
 * context's, and each generation starts it anew. */
OAR_API oar_status oar_generate(oar_context *context, const oar_generation *generation,
                                oar_error *error);

#ifdef __cplusplus
}
#endif

#endif
