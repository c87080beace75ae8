// RUN: oarlock opt %s --split-input-file --tile-attention --lay-out-biases | FileCheck %s

!t = tensor<2x70x8xf32>
!bias = tensor<2x70x70xf32>
// CHECK: %[[FOUND:.*]] = oar.gather
// CHECK-NEXT: oar.transpose %[[FOUND]] [2, 1, 0]
// CHECK-NEXT: oar.materialize
func.func @forward(%x: !t, %table: tensor<32x2xf32>, %places: tensor<70x70x2xi64>) -> !t {
  %0 = oar.gather %table[%places] axes [-1, 2] : (tensor<32x2xf32>, tensor<70x70x2xi64>) -> tensor<70x70x2xf32>
  %1 = oar.transpose %0 [2, 0, 1] : tensor<70x70x2xf32> -> !bias
  %2 = oar.attention %x, %x, %x bias %1 scale 1.0 : (!t, !t, !t, !bias) -> !t
  %3 = oar.attention %2, %2, %2 bias %1 scale 1.0 : (!t, !t, !t, !bias) -> !t
  return %3 : !t
}

// -----

!t = tensor<2x70x8xf32>
!bias = tensor<2x70x70xf32>
// One reader gains nothing.
// CHECK: oar.gather
// CHECK-NOT: oar.materialize
// CHECK: return
func.func @forward(%x: !t, %table: tensor<32x2xf32>, %places: tensor<70x70x2xi64>) -> !t {
  %0 = oar.gather %table[%places] axes [-1, 2] : (tensor<32x2xf32>, tensor<70x70x2xi64>) -> tensor<70x70x2xf32>
  %1 = oar.transpose %0 [2, 0, 1] : tensor<70x70x2xf32> -> !bias
  %2 = oar.attention %x, %x, %x bias %1 scale 1.0 : (!t, !t, !t, !bias) -> !t
  return %2 : !t
}
