#include "processor.h"

#include <stdbool.h>
#include <string.h>

#include "failure.h"

#if defined(__x86_64__)

#include <cpuid.h>

static const char ARCHITECTURE[] = "x86_64";

enum { EAX, EBX, ECX, EDX };

/* The registers that the operating system must save, as bits of XCR0. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

typedef struct feature {
  const char *name;
  unsigned leaf;
  int result;
  int bit;
  unsigned saved_state;
  unsigned subleaf;
} feature;

static const feature FEATURES[] = {
    {"sse4.2", 1, ECX, 20, 0, 0},
    {"movbe", 1, ECX, 22, 0, 0},
    {"popcnt", 1, ECX, 23, 0, 0},
    {"lzcnt", 0x80000001, ECX, 5, 0, 0},
    {"bmi", 7, EBX, 3, 0, 0},
    {"bmi2", 7, EBX, 8, 0, 0},
    {"avx", 1, ECX, 28, YMM_STATE, 0},
    {"fma", 1, ECX, 12, YMM_STATE, 0},
    {"f16c", 1, ECX, 29, YMM_STATE, 0},
    {"avx2", 7, EBX, 5, YMM_STATE, 0},
    {"avxvnni", 7, EAX, 4, YMM_STATE, 1},
    {"avx512f", 7, EBX, 16, ZMM_STATE, 0},
    {"avx512dq", 7, EBX, 17, ZMM_STATE, 0},
    {"avx512cd", 7, EBX, 28, ZMM_STATE, 0},
    {"avx512bw", 7, EBX, 30, ZMM_STATE, 0},
    {"avx512vl", 7, EBX, 31, ZMM_STATE, 0},
    {"avx512vnni", 7, ECX, 11, ZMM_STATE, 0},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, int result, int bit) {
  unsigned results[4];
  return __get_cpuid_count(leaf, subleaf, &results[EAX], &results[EBX], &results[ECX],
                           &results[EDX]) &&
         results[result] >> bit & 1;
}

static unsigned saved_state(void) {
  unsigned low = 0, high = 0;
  bool has_xgetbv = cpuid_bit(1, 0, ECX, 27);
  if (has_xgetbv)
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool is_present(const feature *wanted) {
  return cpuid_bit(wanted->leaf, wanted->subleaf, wanted->result, wanted->bit) &&
         (saved_state() & wanted->saved_state) == wanted->saved_state;
}

#elif defined(__aarch64__)

#include <sys/auxv.h>

static const char ARCHITECTURE[] = "aarch64";

typedef struct feature {
  const char *name;
  unsigned long capability;
} feature;

static const feature FEATURES[] = {{"neon", HWCAP_ASIMD}, {"dotprod", HWCAP_ASIMDDP}};

static bool is_present(const feature *wanted) { return getauxval(AT_HWCAP) & wanted->capability; }

#else
#error "the CPU device runs on x86-64 and AArch64"
#endif

static const feature *find_feature(const char *name) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; ++i)
    if (strcmp(name, FEATURES[i].name) == 0)
      return &FEATURES[i];
  return NULL;
}

oar_device_status oar_cpu_check_processor(const oar_device_code *code, oar_device_error *error) {
  static const char REMEDY[] = "compile the model again for this machine";
  if (strcmp(code->architecture, ARCHITECTURE) != 0)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the code is for %.100s, but this processor is %s; %s",
                           code->architecture, ARCHITECTURE, REMEDY);
  char missing[256] = "";
  for (size_t i = 0; i < code->feature_count; ++i) {
    /* It asks nothing of the processor, but makes a runtime without imports.c refuse the code. */
    if (strcmp(code->features[i], "imports") == 0)
      continue;
    const feature *wanted = find_feature(code->features[i]);
    if (!wanted)
      return oar_device_fail(
          error, OAR_DEVICE_UNSUPPORTED,
          "the code needs the processor feature '%.100s', which this runtime does "
          "not know on %s; upgrade Oarlock",
          code->features[i], ARCHITECTURE);
    size_t used = strlen(missing);
    if (!is_present(wanted))
      snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", wanted->name);
  }
  if (*missing)
    return oar_device_fail(error, OAR_DEVICE_UNSUPPORTED,
                           "the code needs instructions that this processor lacks (%s); %s",
                           missing, REMEDY);
  return OAR_DEVICE_OK;
}
