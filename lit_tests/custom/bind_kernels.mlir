// RUN: oarlock opt %s --bind-kernels=file=%S/kernels.py --resolve-calls=file=%S/kernels.py \
// RUN:   | FileCheck %s

// CHECK: oar.custom_kernels = [{function = "product", language = "c", library = "libproducts.so", op = "oar.matmul"}, {function = "weigh", language = "cuda"
oar.dim n from 1 to 64 example 4

// CHECK: func.func private @reference_0_0(
// CHECK-NEXT: oar.matmul
// CHECK: func.func private @reference_1_0(
// CHECK-NEXT: oar.exp
// CHECK-NEXT: oar.mul

// CHECK-LABEL: func.func @forward
func.func @forward(%x: tensor<?x8xf32, #oar.sizes<n, 8>>, %narrow: tensor<8x2xf32>)
    -> tensor<?x2xf32, #oar.sizes<n, 2>> {
  // A transposed weight is stored as the kernel reads it.
  // CHECK: %[[W:.*]] = oar.materialize
  // CHECK: %[[P:.*]] = oar.custom "oar.matmul"(%arg0, %[[W]])
  // CHECK-SAME: reference = @reference_0_0, rule = "mk,kn->mn", values = [0, 1, 2, #oar.sizes<n>, 5.000000e-01]
  %w = oar.weight "w" : tensor<8x8xf32>
  %t = oar.transpose %w [1, 0] : tensor<8x8xf32> -> tensor<8x8xf32>
  %p = oar.matmul %x, %t : (tensor<?x8xf32, #oar.sizes<n, 8>>, tensor<8x8xf32>) -> tensor<?x8xf32, #oar.sizes<n, 8>>
  // The factors may come in either order.
  // CHECK-NEXT: %[[M:.*]] = oar.custom "pattern <lambda>"(%[[P]], %arg0) {blocks = #oar.sizes<n, 8, 1>
  // CHECK-SAME: threads = array<i64: 32, 1, 1>
  %e = oar.exp %p : tensor<?x8xf32, #oar.sizes<n, 8>>
  %m = oar.mul %x, %e : tensor<?x8xf32, #oar.sizes<n, 8>>
  // The condition is false here.
  // CHECK-NEXT: oar.matmul %[[M]], %arg1
  %y = oar.matmul %m, %narrow : (tensor<?x8xf32, #oar.sizes<n, 8>>, tensor<8x2xf32>) -> tensor<?x2xf32, #oar.sizes<n, 2>>
  return %y : tensor<?x2xf32, #oar.sizes<n, 2>>
}
