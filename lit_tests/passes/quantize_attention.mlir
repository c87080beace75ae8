// RUN: oarlock opt %s --split-input-file --quantize-attention | FileCheck %s
// RUN: oarlock opt %s --split-input-file --quantize-attention --tile-attention=fp8=1 | FileCheck %s --check-prefix=CODES
// RUN: oarlock opt %s --split-input-file --quantize-attention --tile-attention | FileCheck %s --check-prefix=WIDE

!q = tensor<6x70x16xbf16>
!k = tensor<2x70x16xbf16>
// Grouped heads are rounded before they are repeated, and equal operands once.
// CHECK: oar.quantize power_of_two {{.*}} block [1, 1, 0] : {{.*}} -> tensor<6x70x16xf8E4M3FN>
// CHECK: oar.quantize power_of_two {{.*}} block [1, 1, 0] : {{.*}} -> tensor<2x70x16xf8E4M3FN>
// CHECK-NOT: oar.quantize
// CHECK: oar.attention {{.*}} causal fp8 : (tensor<6x70x16xbf16>,

// The values are stored by columns, which are padded to 16 keys.
// CODES-NOT: oar.remarks
// CODES-NOT: oar.dequantize
// CODES: oar.materialize {{.*}} tensor<2x16x80xf8E4M3FN>
// CODES: oar.flash {{.*}} scales {{.*}} tiles {{.*}} : (tensor<6x70x16xf8E4M3FN>, {{.*}} tensor<6x70x1xf32>, {{.*}}) -> tensor<6x70x16xbf16>

// WIDE: attention widens its FP8 values, since only sm_90 has a kernel for them
// WIDE: oar.dequantize
// WIDE: oar.flash {{.*}} : (tensor<6x70x16xbf16>,
func.func @forward(%q: !q, %k: !k) -> !q {
  %0 = oar.broadcast %k to [0, 2, 3] : !k -> tensor<2x3x70x16xbf16>
  %1 = oar.reshape %0 : tensor<2x3x70x16xbf16> -> !q
  %2 = oar.attention %q, %1, %1 scale 1.0 causal : (!q, !q, !q) -> !q
  return %2 : !q
}

// -----

!q = tensor<2x1x16xf32>
!k = tensor<2x9x16xf32>
// Of a cache, only the new row is rounded, head by head.
// CHECK: oar.quantize {{.*}} -> tensor<1x2x16xf8E4M3FN>
// CHECK: oar.append
// CHECK-NOT: 9x16xf8E4M3FN
// CHECK: oar.attention {{.*}} fp8
func.func @forward(%q: !q, %row: tensor<1x32xf32>, %cache: tensor<9x32xf32>) -> !q {
  %0 = oar.append %row to %cache : tensor<1x32xf32>, tensor<9x32xf32>
  %1 = oar.reshape %0 : tensor<9x32xf32> -> tensor<9x2x16xf32>
  %2 = oar.transpose %1 [1, 0, 2] : tensor<9x2x16xf32> -> !k
  %3 = oar.attention %q, %2, %2 scale 1.0 : (!q, !k, !k) -> !q
  return %3 : !q
}

// -----

!q = tensor<1x16xf32>
!k = tensor<9x16xf32>
// A cache that something else reads keeps its values.
// CHECK-NOT: oar.quantize
// CHECK: oar.append
// CHECK: oar.quantize {{.*}} -> tensor<9x16xf8E4M3FN>
func.func @forward(%q: !q, %cache: !k) -> (!q, !k) {
  %0 = oar.append %q to %cache : !q, !k
  %1 = oar.attention %q, %0, %0 scale 1.0 : (!q, !k, !k) -> !q
  %2 = oar.add %0, %0 : !k
  return %1, %2 : !q, !k
}
