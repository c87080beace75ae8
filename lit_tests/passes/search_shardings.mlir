// RUN: oarlock opt %s --split-input-file --search-shardings | FileCheck %s

// Reading the matrices takes longest, so they are split: by columns, and then by rows.
// CHECK: oar.plan = "{{.*}}up\22: [null, \22tp\22], \22down\22: [\22tp\22, null]
// CHECK: oar.weight "up" {oar.sharding = #oar.sharding<[{}, {tp}]>}
// CHECK: oar.weight "down" {oar.sharding = #oar.sharding<[{tp}, {}]>}
module attributes {oar.strategies = {tp = ["auto"]}} {
  oar.axis tp size 4
  func.func @forward(%x: tensor<2x512xf32>) -> tensor<2x512xf32> {
    %up = oar.weight "up" : tensor<512x2048xf32>
    %down = oar.weight "down" : tensor<2048x512xf32>
    %0 = oar.matmul %x, %up : (tensor<2x512xf32>, tensor<512x2048xf32>) -> tensor<2x2048xf32>
    %1 = oar.tanh %0 : tensor<2x2048xf32>
    %2 = oar.matmul %1, %down : (tensor<2x2048xf32>, tensor<2048x512xf32>) -> tensor<2x512xf32>
    return %2 : tensor<2x512xf32>
  }
}

// -----

// Too little work to be worth a collective.
// CHECK: oar.weight "small" {oar.sharding = #oar.sharding<[{}, {}]>}
module attributes {oar.strategies = {tp = ["auto"]}} {
  oar.axis tp size 4
  func.func @forward(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
    %w = oar.weight "small" : tensor<8x8xf32>
    %0 = oar.matmul %x, %w : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    return %0 : tensor<8x8xf32>
  }
}
