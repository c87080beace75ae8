// RUN: oarlock opt %s --mark-layers='recipe=fp8-tensor' --differentiate | FileCheck %s
// RUN: oarlock opt %s --mark-layers='recipe=fp8-tensor' --differentiate --quantize \
// RUN:   | FileCheck %s --check-prefix=CODES
// RUN: oarlock opt %s --mark-layers='recipe=fp8' --differentiate --quantize --factor-scales \
// RUN:   --decompose --lay-out-factors | FileCheck %s --check-prefix=GPU

// CHECK: oar.layers = [{kind = "linear", name = "layer", recipe = "fp8-tensor"}]
// CHECK: %[[W:.*]] = oar.state "layer.weight"
// CHECK-DAG: oar.linear forward %arg0, %[[W]] transposed of "layer" in "fp8-tensor"
// CHECK-DAG: oar.linear input_gradient %arg1, %[[W]] transposed
// CHECK-DAG: oar.linear weight_gradient %arg0, %arg1 transposed {{.*}} -> tensor<32x200xf32>

// With one scale for each, three tensors of codes serve all three products.
// CODES-DAG: oar.quantize exact %arg0, {{.*}}strict{{.*}} -> tensor<150x200xf8E4M3FN>
// CODES-DAG: oar.quantize exact {{.*}} -> tensor<32x200xf8E4M3FN>
// CODES-DAG: oar.quantize exact %arg1, {{.*}} -> tensor<150x32xf8E5M2>
// CODES-DAG: oar.scaled_matmul {{.*}} (tensor<150x200xf8E4M3FN>, tensor<200x32xf8E4M3FN>,
// CODES-DAG: oar.scaled_matmul {{.*}} (tensor<150x32xf8E5M2>, tensor<32x200xf8E4M3FN>,
// CODES-DAG: oar.scaled_matmul {{.*}} (tensor<32x150xf8E5M2>, tensor<150x200xf8E4M3FN>,
// CODES-NOT: oar.quantize

// The codes of both gradients' products lie along their sums, in lines of a multiple of 16 bytes.
// GPU-DAG: oar.materialize {{.*}} : tensor<200x32xf8E4M3FN>
// GPU-DAG: oar.materialize {{.*}} : tensor<200x160xf8E4M3FN>
// GPU-DAG: oar.materialize {{.*}} : tensor<32x160xf8E4M3FN>
func.func @forward(%input: tensor<150x200xf32>, %dy: tensor<150x32xf32>)
    -> (tensor<150x32xf32>, tensor<150x200xf32>, tensor<32x200xf32>) {
  %state = oar.state "layer.weight" : tensor<32x200xf32>
  %w = oar.variable 0 of %state : tensor<32x200xf32>
  %x = oar.variable 1 of %input : tensor<150x200xf32>
  %0 = oar.transpose %w [1, 0] : tensor<32x200xf32> -> tensor<200x32xf32>
  %y = oar.matmul %x, %0 : (tensor<150x200xf32>, tensor<200x32xf32>) -> tensor<150x32xf32>
  %dx = oar.gradient(%y) times (%dy) by %x : (tensor<150x32xf32>) -> tensor<150x200xf32>
  %dw = oar.gradient(%y) times (%dy) by %w : (tensor<150x32xf32>) -> tensor<32x200xf32>
  return %y, %dx, %dw : tensor<150x32xf32>, tensor<150x200xf32>, tensor<32x200xf32>
}
