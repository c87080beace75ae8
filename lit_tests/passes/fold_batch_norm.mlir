// RUN: oarlock opt %s --fold-batch-norm --split-input-file | FileCheck %s

!image = tensor<1x5x4xf32>
!filter = tensor<1x4x4xf32>
!v = tensor<4xf32>

// CHECK-LABEL: @forward
// CHECK-DAG: %[[FILTER:.*]] = oar.weight "filter"
// CHECK-DAG: %[[SCALE:.*]] = oar.weight "scale"
// CHECK-DAG: %[[SHIFT:.*]] = oar.weight "shift"
// CHECK: %[[SCALED:.*]] = oar.mul %[[FILTER]], {{.*}} : tensor<1x4x4xf32>
// CHECK: %[[CONV:.*]] = oar.conv %arg0, %[[SCALED]]
// CHECK: %[[BIAS:.*]] = oar.mul %[[SHIFT]], %[[SCALE]] : tensor<4xf32>
// CHECK: oar.add %[[BIAS]], %[[SHIFT]] : tensor<4xf32>
// CHECK: %[[RESULT:.*]] = oar.add %[[CONV]]
// The filter's other user keeps it as it was.
// CHECK-NEXT: return %[[RESULT]], %[[FILTER]]
func.func @forward(%x: !image) -> (!image, !filter) {
  %filter = oar.weight "filter" : !filter
  %scale = oar.weight "scale" : !v
  %shift = oar.weight "shift" : !v
  %scales = oar.broadcast %scale to [2] : !v -> !image
  %0 = oar.conv %x, %filter strides [1] dilations [1] low [0] high [0] groups 1 : (!image, !filter) -> !image
  %shifts = oar.broadcast %shift to [2] : !v -> !image
  %1 = oar.add %0, %shifts : !image
  %2 = oar.mul %1, %scales : !image
  %3 = oar.add %2, %shifts : !image
  return %3, %filter : !image, !filter
}

// -----
!image = tensor<1x4x4xf32>

// The scale is for each position, not for each feature.
// CHECK-LABEL: @forward
// CHECK: %[[CONV:.*]] = oar.conv
// CHECK: oar.mul %[[CONV]]
func.func @forward(%x: !image) -> !image {
  %filter = oar.weight "filter" : !image
  %scale = oar.weight "scale" : tensor<4xf32>
  %0 = oar.conv %x, %filter strides [1] dilations [1] low [0] high [0] groups 1 : (!image, !image) -> !image
  %1 = oar.broadcast %scale to [1] : tensor<4xf32> -> !image
  %2 = oar.mul %0, %1 : !image
  return %2 : !image
}
