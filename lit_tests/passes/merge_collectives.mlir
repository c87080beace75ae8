// RUN: oarlock opt %s --merge-collectives | FileCheck %s
// RUN: oarlock opt %s --merge-collectives='most-bytes=8' | FileCheck %s --check-prefix=LARGE

// The first two are independent. The third needs their sum.
// CHECK: oar.all_reduce sum {{.*}} : tensor<8xf32> -> tensor<8xf32>
// CHECK: oar.add
// CHECK: oar.all_reduce sum {{.*}} : tensor<4xf32> -> tensor<4xf32>
// CHECK-NOT: oar.all_reduce
// LARGE-COUNT-3: oar.all_reduce
oar.axis x size 2
func.func @forward(%a: tensor<2x2xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %0 = oar.all_reduce sum %a over {x} : tensor<2x2xf32> -> tensor<2x2xf32>
  %1 = oar.reshape %0 : tensor<2x2xf32> -> tensor<4xf32>
  %2 = oar.all_reduce sum %b over {x} : tensor<4xf32> -> tensor<4xf32>
  %3 = oar.add %1, %2 : tensor<4xf32>
  %4 = oar.all_reduce sum %3 over {x} : tensor<4xf32> -> tensor<4xf32>
  return %4 : tensor<4xf32>
}
