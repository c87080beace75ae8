// RUN: oarlock opt %s --split-input-file --propagate-shardings | FileCheck %s

// From one weight, forward through the activation and back into the next weight.
// CHECK-LABEL: @forward
// CHECK: oar.tanh {{.*}}oar.origin = "tp from up", oar.sharding = #oar.sharding<[{}, {tp}]>
// CHECK: oar.weight "down" {oar.origin = "tp from up", oar.sharding = #oar.sharding<[{tp}, {}]>}
// CHECK: oar.matmul {{.*}} #oar.sharding<[{}, {}] pending sum {tp}>
oar.axis tp size 2
func.func @forward(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %up = oar.weight "up" {oar.sharding = #oar.sharding<[{}, {tp}]>} : tensor<8x16xf32>
  %0 = oar.matmul %x, %up : (tensor<4x8xf32>, tensor<8x16xf32>) -> tensor<4x16xf32>
  %1 = oar.tanh %0 : tensor<4x16xf32>
  %down = oar.weight "down" : tensor<16x8xf32>
  %2 = oar.matmul %1, %down : (tensor<4x16xf32>, tensor<16x8xf32>) -> tensor<4x8xf32>
  return %2 : tensor<4x8xf32>
}

// -----

// The boundaries move into each third of a fused QKV, and between its three heads.
// CHECK-LABEL: @forward
// CHECK: oar.weight "qkv" {oar.sharding = #oar.sharding<[{}, {tp : 12 by 8}]>}
// CHECK: oar.reshape {{.*}} #oar.sharding<[{}, {tp}, {}]>
oar.axis tp size 2
func.func @forward(%x: tensor<4x8xf32>) -> tensor<4x3x4xf32> {
  %qkv = oar.weight "qkv" {oar.sharding = #oar.sharding<[{}, {tp}]>} : tensor<8x36xf32>
  %0 = oar.matmul %x, %qkv : (tensor<4x8xf32>, tensor<8x36xf32>) -> tensor<4x36xf32>
  %1 = oar.slice %0 from [0, 12] by [1, 1] : tensor<4x36xf32> -> tensor<4x12xf32>
  %2 = oar.reshape %1 : tensor<4x12xf32> -> tensor<4x3x4xf32>
  return %2 : tensor<4x3x4xf32>
}

// -----

// An open dimension takes an axis, and a closed one does not. Merged dimensions keep both.
// CHECK-LABEL: @forward
// CHECK: oar.shard {{.*}} {oar.sharding = #oar.sharding<[{dp}, {sp}, {}]>}
// CHECK: oar.reshape {{.*}} #oar.sharding<[{dp : n | sp : 6}, {}]>
oar.dim n from 1 to 9 example 2
oar.axis dp size 2
oar.axis sp size 2
oar.axis tp size 2
!rows = tensor<?x6x4xf32, #oar.sizes<n, 6, 4>>
!flat = tensor<?x4xf32, #oar.sizes<6*n, 4>>
func.func @forward(%x: !rows {oar.sharding = #oar.sharding<[{dp}, {}, {tp}]>}) -> !flat {
  %0 = oar.shard %x as <[{?}, {sp}, {}]> : !rows
  %1 = oar.reshape %0 : !rows -> !flat
  return %1 : !flat
}
