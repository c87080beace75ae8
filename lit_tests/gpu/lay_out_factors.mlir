// RUN: oarlock opt %s --split-input-file --lay-out-factors | FileCheck %s

// A weight of [terms, columns] is stored transposed.
// CHECK-LABEL: @forward
// CHECK: %[[STORED:.*]] = oar.materialize {{.*}} : tensor<20x6xf32>
// CHECK: %[[VIEW:.*]] = oar.transpose %[[STORED]]
// CHECK: oar.matmul %arg0, %[[VIEW]]
func.func @forward(%x: tensor<5x6xf32>) -> tensor<5x20xf32> {
  %w = oar.weight "w" : tensor<6x20xf32>
  %0 = oar.matmul %x, %w : (tensor<5x6xf32>, tensor<6x20xf32>) -> tensor<5x20xf32>
  return %0 : tensor<5x20xf32>
}

// -----

// A linear layer's weight stays. The heads are merged by the kernel that computes them.
// CHECK-LABEL: @forward
// CHECK: %[[MERGED:.*]] = oar.materialize {{.*}} : tensor<5x2x3xf32>
// CHECK: oar.reshape %[[MERGED]]
// CHECK-NOT: oar.materialize
func.func @forward(%x: tensor<2x5x3xf32>) -> tensor<5x20xf32> {
  %heads = oar.exp %x : tensor<2x5x3xf32>
  %0 = oar.transpose %heads [1, 0, 2] : tensor<2x5x3xf32> -> tensor<5x2x3xf32>
  %1 = oar.reshape %0 : tensor<5x2x3xf32> -> tensor<5x6xf32>
  %w = oar.weight "w" : tensor<20x6xf32>
  %2 = oar.transpose %w [1, 0] : tensor<20x6xf32> -> tensor<6x20xf32>
  %3 = oar.matmul %1, %2 : (tensor<5x6xf32>, tensor<6x20xf32>) -> tensor<5x20xf32>
  return %3 : tensor<5x20xf32>
}
