// RUN: oarlock opt %s --form-kernels --overlap-collectives --plan-memory | FileCheck %s

// The collective starts before the matmul, whose result must not take its input's memory.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[SENT:.*]] = oar.launch @exp_{{[0-9]+}}(%arg0) at [[[PLACE:[0-9]+]]]
// CHECK-NEXT: %[[SUM:.*]] = oar.all_reduce sum %[[SENT]] over {x} overlapped
// CHECK-NEXT: oar.launch @matmul
// CHECK-NOT: at [[[PLACE]]]
// CHECK: oar.launch {{.*}}%[[SUM]]
oar.axis x size 2
func.func @forward(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = oar.matmul %a, %a : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = oar.exp %a : tensor<4x4xf32>
  %2 = oar.all_reduce sum %1 over {x} : tensor<4x4xf32> -> tensor<4x4xf32>
  %3 = oar.matmul %0, %2 : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %3 : tensor<4x4xf32>
}
