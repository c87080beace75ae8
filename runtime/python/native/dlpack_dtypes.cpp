#include "dlpack_dtypes.h"

namespace nb = nanobind;

namespace oarlock {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr struct {
  Code code;
  uint8_t bits;
  oar_dtype dtype;
} kDtypes[] = {
    {Code::Bool, 8, OAR_BOOL},
    {Code::UInt, 8, OAR_UINT8},
    {Code::Int, 8, OAR_INT8},
    {Code::UInt, 16, OAR_UINT16},
    {Code::Int, 16, OAR_INT16},
    {Code::UInt, 32, OAR_UINT32},
    {Code::Int, 32, OAR_INT32},
    {Code::UInt, 64, OAR_UINT64},
    {Code::Int, 64, OAR_INT64},
    {Code::Float, 16, OAR_FLOAT16},
    {Code::Bfloat, 16, OAR_BFLOAT16},
    {Code::Float, 32, OAR_FLOAT32},
    {Code::Float, 64, OAR_FLOAT64},
    {Code::Complex, 64, OAR_COMPLEX64},
    {Code::Complex, 128, OAR_COMPLEX128},
    {Code::Float8_E4M3FN, 8, OAR_FLOAT8_E4M3FN},
    {Code::Float8_E5M2, 8, OAR_FLOAT8_E5M2},
    {Code::Float8_E8M0FNU, 8, OAR_FLOAT8_E8M0FNU},
    // DLPack's own 4-bit float is packed. These codes take a byte each, and travel as bytes.
    {Code::UInt, 8, OAR_FLOAT4_E2M1FN},
};

} // namespace

oar_dtype from_dlpack(nb::dlpack::dtype dtype) {
  for (const auto &known : kDtypes)
    if (dtype == nb::dlpack::dtype{static_cast<uint8_t>(known.code), known.bits, 1})
      return known.dtype;
  return OAR_DTYPE_NONE;
}

nb::dlpack::dtype to_dlpack(oar_dtype dtype) {
  for (const auto &known : kDtypes)
    if (dtype == known.dtype)
      return {static_cast<uint8_t>(known.code), known.bits, 1};
  return {};
}

} // namespace oarlock
