// RUN: oarlock opt %s --form-kernels=several-results=1 --check-matmuls | FileCheck %s

// The kernel also stores its sums, wide and before the epilogue.
// CHECK: func.func private @matmul_0(
// CHECK: %[[SUMS:.*]] = oar.matmul {{.*}} -> tensor<4x8xf32>
// CHECK: %[[RESULT:.*]] = oar.tanh
// CHECK: return %[[SUMS]], %[[RESULT]]
// Each of the two matmuls is checked in every second call.
// CHECK: func.func @forward
// CHECK-NEXT: %[[FIRST:.*]]:2 = oar.launch @matmul_0(%arg0, %arg1)
// CHECK-COUNT-5: oar.launch @checksum_{{.*}}oar.sampled = array<i64: 2, 0>
// CHECK-NEXT: %[[VERDICT:.*]] = oar.launch @checksum_5({{.*}}%[[FIRST]]#0{{.*}}kind = "checksum"
// CHECK-NEXT: oar.await %[[VERDICT]]
// CHECK-NEXT: oar.launch @matmul_0(%[[FIRST]]#1, %arg1)
// CHECK-COUNT-6: oar.launch @checksum_{{.*}}oar.sampled = array<i64: 2, 1>
module attributes {oar.detect_corruption = 16 : i64} {
  func.func @forward(%x: tensor<4x8xbf16>, %w: tensor<8x8xbf16>) -> tensor<4x8xbf16> {
    %0 = oar.matmul %x, %w : (tensor<4x8xbf16>, tensor<8x8xbf16>) -> tensor<4x8xbf16>
    %1 = oar.tanh %0 : tensor<4x8xbf16>
    %2 = oar.matmul %1, %w : (tensor<4x8xbf16>, tensor<8x8xbf16>) -> tensor<4x8xbf16>
    %3 = oar.tanh %2 : tensor<4x8xbf16>
    return %3 : tensor<4x8xbf16>
  }
}
