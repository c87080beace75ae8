// RUN: oarlock opt %s --pack-weights='panel-bytes=32' | FileCheck %s
// RUN: oarlock opt %s --pack-weights='panel-bytes=32' --hoist-weights | FileCheck %s --check-prefix=TIED

// CHECK: oar.pad {{.*}} -> tensor<6x24xf32>
// CHECK: oar.materialize {{.*}} : tensor<3x6x8xf32>
// CHECK: %[[UNPACKED:.*]] = oar.slice {{.*}} -> tensor<6x20xf32>
// CHECK: %[[TABLE:.*]] = oar.transpose %[[UNPACKED]]
// CHECK: oar.gather %[[TABLE]]
// CHECK: oar.matmul {{.*}}, %[[UNPACKED]]

// The embedding and the head share the one packed tensor.
// TIED-LABEL: @forward
// TIED-NEXT: oar.weight "table#prepared0" : tensor<3x6x8xf32>
// TIED-NOT: oar.weight
func.func @forward(%ids: tensor<5x6xi64>) -> tensor<5x20xf32> {
  %table = oar.weight "table" : tensor<20x6xf32>
  %0 = oar.gather %table[%ids] axes [-1, 1] : (tensor<20x6xf32>, tensor<5x6xi64>) -> tensor<5x6xf32>
  %1 = oar.transpose %table [1, 0] : tensor<20x6xf32> -> tensor<6x20xf32>
  %2 = oar.matmul %0, %1 : (tensor<5x6xf32>, tensor<6x20xf32>) -> tensor<5x20xf32>
  return %2 : tensor<5x20xf32>
}
