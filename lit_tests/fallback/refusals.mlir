// RUN: oarlock opt %s --refuse-products=target=npu | FileCheck %s --check-prefix=PRODUCTS
// RUN: oarlock opt %s --refuse-ops=target=npu --form-kernels --lower-to-linalg \
// RUN:   --refuse-kernels=target=npu | FileCheck %s

// Only contractions and attention are asked about early.
// PRODUCTS: oar.matmul %arg0, %arg0 :
// PRODUCTS-NEXT: oar.sin %0 :
// PRODUCTS-NEXT: oar.matmul %arg1, %arg1 {oar.fallback = "the chip has no float64"}

// The sine would be the first matmul's epilogue if the chip took it.
// CHECK-LABEL: @forward
// CHECK-NEXT: oar.launch @matmul_0(%arg0) :
// CHECK-NEXT: oar.launch @sin_1(%0) {oar.fallback, oar.refusals = [{op = "oar.sin", reason =
// CHECK-NEXT: oar.launch @matmul_2(%arg1) {oar.fallback, {{.*}}"the chip has no float64"
!m = tensor<8x8xf32>
!d = tensor<8x8xf64>
func.func @forward(%x: !m, %y: !d) -> (!m, !d) {
  %0 = oar.matmul %x, %x : (!m, !m) -> !m
  %1 = oar.sin %0 : !m
  %2 = oar.matmul %y, %y : (!d, !d) -> !d
  return %1, %2 : !m, !d
}
