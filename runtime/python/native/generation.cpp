#include "generation.h"

#include <exception>

#include "refusal.h"

namespace nb = nanobind;

namespace oarlock {
namespace {

struct Receiver {
  const nb::callable &function;
  size_t batch;
  std::exception_ptr thrown;
};

// Not noexcept: at exit, Python ends a daemon thread that asks for the GIL by unwinding it.
bool pass_on(void *user_data, const int64_t *tokens) {
  Receiver &receiver = *static_cast<Receiver *>(user_data);
  nb::gil_scoped_acquire held;
  try {
    // This is where Ctrl-C gets its turn.
    if (PyErr_CheckSignals() != 0)
      throw nb::python_error();
    nb::list column;
    for (size_t row = 0; row < receiver.batch; ++row)
      column.append(tokens[row]);
    receiver.function(column);
  } catch (const std::exception &) {
    receiver.thrown = std::current_exception();
  }
  return !receiver.thrown;
}

} // namespace

void generate(oar_context *context, const Tokens &prompt, const std::optional<Tokens> &mask,
              oar_generation request, const nb::callable &receive) {
  if (mask && mask->size() != prompt.size())
    throw nb::value_error("the mask must have the prompt's shape");
  Receiver receiver{receive, prompt.shape(0), nullptr};
  request.struct_size = sizeof request;
  request.input_ids = prompt.data();
  request.attention_mask = mask ? mask->data() : nullptr;
  request.batch = static_cast<int64_t>(prompt.shape(0));
  request.length = static_cast<int64_t>(prompt.shape(1));
  request.receive = pass_on;
  request.user_data = &receiver;
  {
    nb::gil_scoped_release released;
    if (oar_error error; oar_generate(context, &request, &error) != OAR_OK)
      throw Refusal(error.message);
  }
  if (receiver.thrown)
    std::rethrow_exception(receiver.thrown);
}

} // namespace oarlock
