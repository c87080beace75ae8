// RUN: oarlock opt %s --split-input-file --propagate-shardings --partition | FileCheck %s

// An all-reduce and a slice are a reduce-scatter. Another dimension's turn is an all-to-all.
// CHECK-LABEL: @forward
// CHECK: oar.matmul {{.*}} (tensor<4x4xf32>, tensor<4x6xf32>)
// CHECK-NOT: oar.all_reduce
// CHECK: oar.reduce_scatter sum {{.*}} over {tp} : tensor<2x2x6xf32> -> tensor<2x6xf32>
// CHECK: oar.all_to_all {{.*}} over {tp} : tensor<2x2x3xf32>
// CHECK: oar.all_gather {{.*}} over {tp} delivery
oar.axis tp size 2
func.func @forward(%x: tensor<4x8xf32>) -> tensor<4x6xf32> {
  %w = oar.weight "w" {oar.sharding = #oar.sharding<[{tp}, {}]>} : tensor<8x6xf32>
  %0 = oar.matmul %x, %w : (tensor<4x8xf32>, tensor<8x6xf32>) -> tensor<4x6xf32>
  %1 = oar.shard %0 as <[{}, {}]> : tensor<4x6xf32>
  %2 = oar.shard %1 as <[{tp}, {}]> : tensor<4x6xf32>
  %3 = oar.shard %2 as <[{}, {tp}]> : tensor<4x6xf32>
  return %3 : tensor<4x6xf32>
}

// -----

// Two pending sums are added before one all-reduce, and a scalar only after it. The padding of an
// uneven share is kept out of the sums.
// CHECK-LABEL: @forward
// CHECK: oar.select
// CHECK: %[[SUMS:.*]] = oar.add
// CHECK-NEXT: %[[TOTAL:.*]] = oar.all_reduce sum %[[SUMS]] over {x}
// CHECK-NOT: oar.all_reduce
// CHECK: oar.add %[[TOTAL]]
oar.axis x size 2
func.func @forward(%a: tensor<3xf32> {oar.sharding = #oar.sharding<[{x}]>}) -> tensor<f32> {
  %0 = oar.exp %a : tensor<3xf32>
  %1 = oar.reduce sum %0 over [0] : tensor<3xf32> -> tensor<f32>
  %2 = oar.reduce sum %a over [0] : tensor<3xf32> -> tensor<f32>
  %3 = oar.add %1, %2 : tensor<f32>
  %one = oar.full(1.0 : f32) : tensor<f32>
  %4 = oar.add %3, %one : tensor<f32>
  return %4 : tensor<f32>
}

// -----

// A window of 3 with a dilation of 2 takes two columns from each neighbour.
// CHECK-LABEL: @forward
// CHECK: oar.permute {{.*}} over {x} by 1 : tensor<1x2x4xf32>
// CHECK: oar.permute {{.*}} over {x} by -1 : tensor<1x2x4xf32>
// CHECK: oar.conv {{.*}} low [0] high [0] {{.*}} (tensor<1x8x4xf32>, {{.*}} -> tensor<1x4x4xf32>
oar.axis x size 3
func.func @forward(%a: tensor<1x12x4xf32> {oar.sharding = #oar.sharding<[{}, {x}, {}]>}) -> tensor<1x12x4xf32> {
  %w = oar.weight "w" : tensor<3x4x4xf32>
  %0 = oar.conv %a, %w strides [1] dilations [2] low [2] high [2] groups 1 : (tensor<1x12x4xf32>, tensor<3x4x4xf32>) -> tensor<1x12x4xf32>
  return %0 : tensor<1x12x4xf32>
}
