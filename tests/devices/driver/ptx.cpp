// Interprets the little of PTX that the runtime's copy kernel uses, one thread after another.

#include <sstream>

#include "state.h"

namespace stand_in {
namespace {

enum Opcode {
  kMove,
  kAdd,
  kMultiply,
  kMad,
  kDivide,
  kRemainder,
  kLess,
  kEqual,
  kLoad,
  kStore,
  kBranch,
  kReturn
};

struct Form {
  Opcode opcode;
  // For each register that a load or a store moves.
  unsigned bytes = 0;
};

// Every value is 64 bits wide. Those of 32 bits are small, so widening one changes nothing.
const std::map<std::string, Form> kForms = {{"mov.u32", {kMove}},
                                            {"mov.u64", {kMove}},
                                            {"cvt.u64.u32", {kMove}},
                                            {"cvta.to.global.u64", {kMove}},
                                            {"ld.param.u64", {kMove}},
                                            {"add.u64", {kAdd}},
                                            {"mul.wide.u32", {kMultiply}},
                                            {"mad.wide.u32", {kMad}},
                                            {"mad.lo.u64", {kMad}},
                                            {"div.u64", {kDivide}},
                                            {"rem.u64", {kRemainder}},
                                            {"setp.lt.u64", {kLess}},
                                            {"setp.eq.u64", {kEqual}},
                                            {"ld.global.u8", {kLoad, 1}},
                                            {"st.global.u8", {kStore, 1}},
                                            {"ld.global.u16", {kLoad, 2}},
                                            {"st.global.u16", {kStore, 2}},
                                            {"ld.global.u32", {kLoad, 4}},
                                            {"st.global.u32", {kStore, 4}},
                                            {"ld.global.u64", {kLoad, 8}},
                                            {"st.global.u64", {kStore, 8}},
                                            {"ld.global.v2.u64", {kLoad, 8}},
                                            {"st.global.v2.u64", {kStore, 8}},
                                            {"bra", {kBranch}},
                                            {"ret", {kReturn}}};

struct Instruction {
  Form form;
  // It runs if the slot `guard` is 0 and `unless` holds, or neither.
  size_t guard;
  bool unless;
  size_t operands[4];
  size_t count;
};

// Parameters, registers, literals and labels each have a slot. The parameters' come first.
struct Program {
  size_t slot(const std::string &name) {
    auto [found, is_new] = slots.emplace(name, initial.size());
    if (is_new)
      initial.push_back(std::isdigit(name[0]) ? std::stoull(name) : 0xBAD0BAD0BAD0BAD0);
    return found->second;
  }

  std::map<std::string, size_t> slots;
  std::vector<uint64_t> initial;
  std::vector<Instruction> code;
};

void parse_statement(const std::string &statement, Program &program) {
  std::istringstream words(statement);
  std::string word;
  if (!(words >> word) || word == ".reg")
    return;
  if (word.back() == ':') {
    size_t label = program.slot(word.substr(0, word.size() - 1));
    program.initial[label] = program.code.size();
    words >> word;
  }
  Instruction instruction{{}, program.slot("1"), false, {}, 0};
  if (word[0] == '@') {
    instruction.unless = word[1] == '!';
    instruction.guard = program.slot(word.substr(1 + instruction.unless));
    words >> word;
  }
  require(kForms.count(word), "the stand-in lacks an instruction", CUDA_ERROR_INVALID_PTX);
  instruction.form = kForms.at(word);
  while (instruction.count < 4 && words >> word)
    instruction.operands[instruction.count++] = program.slot(word);
  program.code.push_back(instruction);
}

void access_memory(const Instruction &instruction, uint64_t *values, int gpu) {
  bool is_load = instruction.form.opcode == kLoad;
  size_t parts = instruction.count - 1, bytes = instruction.form.bytes;
  uint64_t address = values[instruction.operands[is_load ? parts : 0]];
  require(address % (parts * bytes) == 0, "a kernel's access is misaligned",
          CUDA_ERROR_MISALIGNED_ADDRESS);
  require(is_on_gpu(address, parts * bytes, gpu), "a kernel's access is outside the GPU's memory",
          CUDA_ERROR_ILLEGAL_ADDRESS);
  for (size_t i = 0; i < parts; ++i) {
    uint64_t *value = &values[instruction.operands[is_load ? i : i + 1]];
    void *place = reinterpret_cast<void *>(address + i * bytes);
    if (is_load)
      std::memcpy(&(*value = 0), place, bytes);
    else
      std::memcpy(place, value, bytes);
  }
}

void run_thread(const Instruction *code, size_t length, uint64_t *values, int gpu) {
  for (size_t next = 0; next < length;) {
    const Instruction &instruction = code[next++];
    if ((values[instruction.guard] == 0) != instruction.unless)
      continue;
    const size_t *operands = instruction.operands;
    uint64_t &result = values[operands[0]], a = values[operands[1]], b = values[operands[2]];
    // clang-format off
    switch (instruction.form.opcode) {
    case kMove: result = a; break;
    case kAdd: result = a + b; break;
    case kMultiply: result = a * b; break;
    case kMad: result = a * b + values[operands[3]]; break;
    case kDivide: result = a / b; break;
    case kRemainder: result = a % b; break;
    case kLess: result = a < b; break;
    case kEqual: result = a == b; break;
    case kLoad: case kStore: access_memory(instruction, values, gpu); break;
    case kBranch: next = result; break;
    case kReturn: return;
    }
    // clang-format on
  }
}

void run_grid(Program program, const Launch &launch) {
  size_t block = program.slot("%ctaid.x"), blocks = program.slot("%nctaid.x");
  size_t thread = program.slot("%tid.x"), threads = program.slot("%ntid.x");
  std::vector<uint64_t> &initial = program.initial;
  for (size_t i = 0; i < launch.parameters.size(); ++i)
    initial[i] = launch.parameters[i][0];
  initial[blocks] = launch.grid;
  initial[threads] = launch.threads;
  std::vector<uint64_t> values;
  for (initial[block] = 0; initial[block] < launch.grid; ++initial[block])
    for (initial[thread] = 0; initial[thread] < launch.threads; ++initial[thread]) {
      values = initial;
      run_thread(program.code.data(), program.code.size(), values.data(), launch.function->gpu);
    }
}

} // namespace

std::shared_ptr<Function> compile_ptx(const std::string &text) {
  size_t entry = text.find(".entry"), body = text.find('{');
  require(entry < body && body != text.npos, "the image is neither ELF nor PTX",
          CUDA_ERROR_INVALID_IMAGE);
  std::string spaced = text;
  for (char &character : spaced)
    character = std::strchr("(),[]{}", character) ? ' ' : character;

  auto function = std::make_shared<Function>();
  Program program;
  std::istringstream head(spaced.substr(entry, body - entry)), statements(spaced.substr(body));
  std::string directive, type, name;
  head >> directive >> function->name;
  while (head >> directive >> type >> name) {
    require(type == ".u64", "the stand-in has only 64-bit parameters", CUDA_ERROR_INVALID_PTX);
    program.slot(name);
    function->parameter_sizes.push_back(8);
  }
  for (std::string statement; std::getline(statements, statement, ';');)
    parse_statement(statement, program);
  function->run = [program](const Launch &launch) { run_grid(program, launch); };
  return function;
}

} // namespace stand_in
