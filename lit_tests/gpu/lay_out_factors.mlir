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

// -----

// Constant codes lie along the sum, in lines of a multiple of 16 bytes, and so do their scales.
// CHECK-LABEL: @forward
// CHECK-DAG: %[[CODES:.*]] = oar.materialize {{.*}} : tensor<20x80xf8E4M3FN>
// CHECK-DAG: %[[CUT:.*]] = oar.slice %[[CODES]]
// CHECK-DAG: %[[RIGHT:.*]] = oar.transpose %[[CUT]]
// CHECK-DAG: %[[SCALES:.*]] = oar.materialize {{.*}} : tensor<20x3xf8E8M0FNU>
// CHECK-DAG: %[[VIEW:.*]] = oar.transpose %[[SCALES]]
// CHECK: oar.scaled_matmul %arg0, %[[RIGHT]]{{.*}}%[[VIEW]]
func.func @forward(%x: tensor<5x70xf32>) -> tensor<5x20xf32> {
  %w = oar.weight "w" : tensor<70x20xf8E4M3FN>
  %s = oar.weight "s" : tensor<3x20xf8E8M0FNU>
  %0 = "oar.scaled_matmul"(%x, %w, %s) <{rhs_block = array<i64: 32, 1>}> : (tensor<5x70xf32>, tensor<70x20xf8E4M3FN>, tensor<3x20xf8E8M0FNU>) -> tensor<5x20xf32>
  return %0 : tensor<5x20xf32>
}

// -----

// Codes of 4 bits go two to a byte. Those of an activation are packed block by block.
// CHECK-LABEL: @forward
// CHECK-DAG: %[[LEFT:.*]] = oar.materialize {{.*}} : tensor<5x4x8xui8>
// CHECK-DAG: %[[RIGHT:.*]] = oar.materialize {{.*}} : tensor<20x32xui8>
// CHECK-DAG: oar.unpack %[[LEFT]]
// CHECK-DAG: oar.unpack %[[RIGHT]]
// CHECK: oar.scaled_matmul
func.func @forward(%x: tensor<5x4x16xf32>) -> tensor<5x20xf32> {
  %blocks = oar.cast %x : tensor<5x4x16xf32> -> tensor<5x4x16xf4E2M1FN>
  %left = oar.reshape %blocks : tensor<5x4x16xf4E2M1FN> -> tensor<5x64xf4E2M1FN>
  %w = oar.weight "w" : tensor<20x64xf4E2M1FN>
  %right = oar.transpose %w [1, 0] : tensor<20x64xf4E2M1FN> -> tensor<64x20xf4E2M1FN>
  %0 = "oar.scaled_matmul"(%left, %right) : (tensor<5x64xf4E2M1FN>, tensor<64x20xf4E2M1FN>) -> tensor<5x20xf32>
  return %0 : tensor<5x20xf32>
}
