// RUN: oarlock opt %s --form-kernels --lower-to-linalg --split-input-file | FileCheck %s

oar.dim n from 1 to 64 example 8
!m = tensor<?x3x16xui8, #oar.sizes<n, 3, 16>>

// Loops that memory does not tell apart become one, over signless integers.
// CHECK-LABEL: @max_0
// CHECK: oar.load %arg0 at [_i0] where [] : {{.*}} -> tensor<?xi8, #oar.sizes<48*n>>
// CHECK: iterator_types = ["parallel"]
// CHECK: arith.maxui
func.func @forward(%x: !m, %y: !m) -> !m {
  %0 = oar.max %x, %y : !m
  return %0 : !m
}

// -----
// Merged heads split the sum's loop, and leave no division in the address.
// CHECK-LABEL: @matmul_0
// CHECK: oar.load %arg0 at [16*_i0 + 80*_i1 + _i2] where [] : tensor<2x5x16xf32> -> tensor<5x2x16xf32>
// CHECK: iterator_types = ["parallel", "parallel", "reduction", "reduction"]{{.*}}oar.contraction
func.func @forward(%x: tensor<2x5x16xf32>, %w: tensor<32x7xf32>) -> tensor<5x7xf32> {
  %0 = oar.transpose %x [1, 0, 2] : tensor<2x5x16xf32> -> tensor<5x2x16xf32>
  %1 = oar.reshape %0 : tensor<5x2x16xf32> -> tensor<5x32xf32>
  %2 = oar.matmul %1, %w : (tensor<5x32xf32>, tensor<32x7xf32>) -> tensor<5x7xf32>
  return %2 : tensor<5x7xf32>
}

// -----
// CHECK-LABEL: @pad_0
// CHECK: oar.load %arg0 at [_i0 - 2] where [_i0 - 2]
// CHECK: oar.evaluate() [_i0 - 2]
// CHECK: arith.select
func.func @forward(%x: tensor<5xf32>) -> tensor<7xf32> {
  %0 = oar.pad %x low [2] high [0] interior [0] (1.0 : f32) : tensor<5xf32> -> tensor<7xf32>
  return %0 : tensor<7xf32>
}

// -----
// CHECK-LABEL: @gather_0
// CHECK: oar.check 0 fails_if
// CHECK: oar.read %arg{{.}}(%{{.*}}) at [_i1 + 8*_v0] where []
func.func @forward(%table: tensor<9x8xf32>, %ids: tensor<4xi64>) -> tensor<4x8xf32> {
  %0 = oar.broadcast %ids to [0] : tensor<4xi64> -> tensor<4x8xi64>
  %1 = oar.gather %table[%0] axes [-1, 1] : (tensor<9x8xf32>, tensor<4x8xi64>) -> tensor<4x8xf32>
  return %1 : tensor<4x8xf32>
}

// -----
// A long sum accumulates in f64.
// CHECK-LABEL: @reduce_0
// CHECK: arith.addf {{.*}} : f64
func.func @forward(%x: tensor<100000xf32>) -> tensor<f32> {
  %0 = oar.reduce sum %x over [0] : tensor<100000xf32> -> tensor<f32>
  return %0 : tensor<f32>
}
