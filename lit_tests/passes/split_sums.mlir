// RUN: oarlock opt %s --split-sums | FileCheck %s

// One result: parts of whole rows, which are added in f64.
// CHECK: oar.reshape %arg0 : {{.*}} -> tensor<8x32x512xf32>
// CHECK-NEXT: oar.reduce sum {{.*}} -> tensor<8xf32>
// CHECK-NEXT: oar.cast {{.*}} tensor<8xf64>
// CHECK-NEXT: oar.reduce sum
// CHECK-NEXT: oar.cast
// Many results.
// CHECK-NEXT: oar.reduce max %arg0
// A long sum with a small result becomes a batch.
// CHECK: oar.matmul {{.*}} (tensor<8x8x256xf32>, tensor<8x256x16xf32>) -> tensor<8x8x16xf32>
// CHECK-NEXT: oar.reduce sum
// CHECK-NEXT: return
func.func @forward(%x: tensor<256x512xf32>, %a: tensor<8x2048xf32>, %b: tensor<2048x16xf32>) -> (tensor<f32>, tensor<512xf32>, tensor<8x16xf32>) {
  %0 = oar.reduce sum %x over [0, 1] : tensor<256x512xf32> -> tensor<f32>
  %1 = oar.reduce max %x over [0] : tensor<256x512xf32> -> tensor<512xf32>
  %2 = oar.matmul %a, %b : (tensor<8x2048xf32>, tensor<2048x16xf32>) -> tensor<8x16xf32>
  return %0, %1, %2 : tensor<f32>, tensor<512xf32>, tensor<8x16xf32>
}
