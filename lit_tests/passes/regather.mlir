// RUN: oarlock opt %s --regather=most-products=0 | FileCheck %s

// A parameter is gathered at its first use, and again after other products.
// CHECK: oar.matmul %arg0, %arg0
// CHECK-NEXT: oar.all_gather
// CHECK-NEXT: oar.reshape
// CHECK-NEXT: oar.matmul
// CHECK-NEXT: oar.matmul
// CHECK-NEXT: oar.all_gather
// CHECK-NEXT: oar.reshape
// CHECK-NEXT: oar.matmul
!m = tensor<4x4xf32>
module attributes {oar.strategies = {dp = ["zero3"]}} {
  oar.axis dp size 2
  func.func @forward(%x: !m) -> !m {
    %share = oar.state "w" {oar.trained} : tensor<2x4xf32>
    %all = oar.all_gather %share over {dp} : tensor<2x4xf32> -> tensor<2x2x4xf32>
    %w = oar.reshape %all : tensor<2x2x4xf32> -> !m
    %0 = oar.matmul %x, %x : (!m, !m) -> !m
    %1 = oar.matmul %0, %w : (!m, !m) -> !m
    %2 = oar.matmul %1, %x : (!m, !m) -> !m
    %3 = oar.matmul %2, %w : (!m, !m) -> !m
    return %3 : !m
  }
}
