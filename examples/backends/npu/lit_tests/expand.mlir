// RUN: oarlock opt %s --npu-expand | FileCheck %s

// CHECK: %[[MINUS_ONE:.*]] = oar.full(-1.0
// CHECK: oar.mul %arg0, %[[MINUS_ONE]]
// CHECK: oar.neg %arg1
func.func @forward(%x: tensor<8xf32>, %i: tensor<8xi32>) -> (tensor<8xf32>, tensor<8xi32>) {
  %0 = oar.neg %x : tensor<8xf32>
  %1 = oar.neg %i : tensor<8xi32>
  return %0, %1 : tensor<8xf32>, tensor<8xi32>
}
