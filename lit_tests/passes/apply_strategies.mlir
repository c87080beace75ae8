// RUN: oarlock opt %s --apply-strategies | FileCheck %s

// CHECK: %arg0: {{.*}} #oar.sharding<[{dp ?}, {?}]>
// CHECK: oar.weight "up" {oar.sharding = #oar.sharding<[{tp ?}, {?}]>}
// CHECK: oar.weight "down" : tensor
module attributes {oar.strategies = {dp = ["data"], tp = ["tensor"]}} {
  oar.axis dp size 2
  oar.axis tp size 2
  func.func @forward(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
    %up = oar.weight "up" : tensor<16x8xf32>
    %0 = oar.transpose %up [1, 0] : tensor<16x8xf32> -> tensor<8x16xf32>
    %1 = oar.matmul %x, %0 : (tensor<4x8xf32>, tensor<8x16xf32>) -> tensor<4x16xf32>
    %down = oar.weight "down" : tensor<16x8xf32>
    %2 = oar.matmul %1, %down : (tensor<4x16xf32>, tensor<16x8xf32>) -> tensor<4x8xf32>
    return %2 : tensor<4x8xf32>
  }
}
