// RUN: oarlock opt %s --flatten-branches --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @forward
// CHECK-NEXT: %[[Y:.*]] = oar.sin %arg0
// CHECK: oar.select %{{.*}}, %[[Y]], %arg0
oar.axis x size 2
func.func @forward(%x: tensor<4xf32>, %p: tensor<i1>) -> tensor<4xf32> {
  %0 = oar.enter %x if %p : tensor<4xf32>
  %1 = oar.sin %0 : tensor<4xf32>
  // expected-remark @+1 {{on a mesh, both sides of this branch are computed}}
  %2 = oar.merge %1 else %x by %p : tensor<4xf32>
  return %2 : tensor<4xf32>
}

// -----
oar.axis x size 2
func.func @forward(%x: tensor<4xi64>, %p: tensor<i1>) -> tensor<4xi64> {
  %0 = oar.enter %x if %p : tensor<4xi64>
  // expected-error @+1 {{can fail and is inside a branch}}
  %1 = oar.div %0, %0 : tensor<4xi64>
  %2 = oar.merge %1 else %x by %p : tensor<4xi64>
  return %2 : tensor<4xi64>
}

// -----
oar.axis x size 2
func.func @forward(%x: tensor<f32>, %p: tensor<i1>) -> tensor<f32> {
  %0 = oar.carry %x : tensor<f32>
  // expected-error @+1 {{is a loop, which cannot run on a mesh}}
  %1 = oar.repeat (%0) as (%0) while %p : tensor<f32>
  %2 = oar.leave 0 of %1 : tensor<f32>
  return %2 : tensor<f32>
}
