// RUN: oarlock opt %s --split-input-file --fuse-attention | FileCheck %s

!t = tensor<2x4x4xf32>
// CHECK-LABEL: @forward
// CHECK: %[[KEYS:.*]] = oar.transpose %arg1
// CHECK: oar.attention %arg0, %[[KEYS]], %arg2 bias %arg3 mask %arg4 scale 1.500000e+01 softcap 3.000000e+01 empty_is_nan
// CHECK-NOT: oar.matmul
func.func @forward(%q: !t, %k: !t, %v: !t, %bias: !t, %mask: tensor<2x4x4xi1>) -> !t {
  %two = oar.full(2.0 : f32) : !t
  %cap = oar.full(30.0 : f32) : !t
  %hidden = oar.full(0xFF800000 : f32) : !t
  %0 = oar.matmul %q, %k : (!t, !t) -> !t
  %1 = oar.div %0, %two : !t
  %2 = oar.tanh %1 : !t
  %3 = oar.mul %cap, %2 : !t
  %4 = oar.add %bias, %3 : !t
  %5 = oar.select %mask, %4, %hidden : !t
  %6 = oar.softmax %5 along 2 : !t
  %7 = oar.matmul %6, %v : (!t, !t) -> !t
  return %7 : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its softmax runs over a batch axis
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %weights = oar.softmax %scores along 0 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its second product does not sum over the axis of the softmax
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %weights = oar.softmax %scores along 1 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its weights have another use
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> (!t, !t) {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %weights = oar.softmax %scores along 2 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out, %weights : !t, !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its scores have another use
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> (!t, !t) {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %weights = oar.softmax %scores along 2 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out, %scores : !t, !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its weights pass through oar.mul
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %0 = oar.softmax %scores along 2 : !t
  %weights = oar.mul %0, %q : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its scores pass through oar.mul
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %0 = oar.mul %scores, %q : !t
  %weights = oar.softmax %0 along 2 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its scores pass through oar.tanh
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %0 = oar.add %scores, %q : !t
  %1 = oar.tanh %0 : !t
  %weights = oar.softmax %1 along 2 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: its scores are rounded from float32 to bfloat16
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %0 = oar.cast %scores : !t -> tensor<2x4x4xbf16>
  %1 = oar.cast %0 : tensor<2x4x4xbf16> -> !t
  %weights = oar.softmax %1 along 2 : !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<2x4x4xf32>
// CHECK: oar.remarks = {{.*}}attention is not fused: a reshape mixes its queries or keys
// CHECK-NOT: oar.attention
// CHECK: oar.softmax
// CHECK-NOT: oar.attention
// CHECK: return
func.func @forward(%q: !t, %k: !t, %v: !t) -> !t {
  %scores = oar.matmul %q, %k : (!t, !t) -> !t
  %0 = oar.reshape %scores : !t -> tensor<2x16xf32>
  %1 = oar.softmax %0 along 1 : tensor<2x16xf32>
  %weights = oar.reshape %1 : tensor<2x16xf32> -> !t
  %out = oar.matmul %weights, %v : (!t, !t) -> !t
  return %out : !t
}
