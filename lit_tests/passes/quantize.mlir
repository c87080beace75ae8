// RUN: oarlock opt %s --quantize='recipe=fp8 overrides=last:wide' | FileCheck %s
// RUN: oarlock opt %s --quantize='recipe=int8' --factor-scales | FileCheck %s --check-prefix=FACTORED
// RUN: oarlock opt %s --quantize='recipe=int8' --factor-scales --widen-activations='integers=u8' \
// RUN:   --decompose --pack-weights | FileCheck %s --check-prefix=VNNI
// RUN: oarlock opt %s --quantize='recipe=nvfp4' --widen-activations --decompose --pack-weights \
// RUN:   | FileCheck %s --check-prefix=PAIRS

// CHECK: oar.quantize power_of_two {{.*}} block [128, 128] {{.*}} -> tensor<32x200xf8E4M3FN>
// CHECK: %[[CODES:.*]] = oar.quantize power_of_two %arg0, {{.*}} block [1, 128]
// CHECK: oar.scaled_matmul %[[CODES]], {{.*}} lhs_block [1, 128] rhs_block [128, 128]
// CHECK-NOT: oar.quantize power_of_two %arg0
// CHECK: oar.scaled_matmul %[[CODES]],
// CHECK: oar.matmul

// Scales that all terms of a sum share multiply its result.
// FACTORED: %[[SUMS:.*]] = oar.scaled_matmul {{%[0-9]+, %[0-9]+}} : (tensor<4x200xi8>, tensor<200x32xi8>) -> tensor<4x32xi32>
// FACTORED: oar.cast %[[SUMS]]

// VNNI: oar.materialize {{.*}} : tensor<2x50x16x4xi8>
// VNNI: %[[SUMS:.*]] = oar.scaled_matmul {{.*}} (tensor<4x200xui8>, tensor<200x32xi8>)
// VNNI: oar.sub %[[SUMS]]

// PAIRS: oar.materialize {{.*}} : tensor<2x13x16xf8E4M3FN>
// PAIRS: oar.materialize {{.*}} : tensor<2x100x16x1xui8>
// PAIRS: oar.scaled_matmul {{.*}} rhs_block [16, 1] : (tensor<4x200xf32>, tensor<200x32xf4E2M1FN>,
func.func @forward(%x: tensor<4x200xf32>) -> tensor<4x8xf32> {
  %first = oar.weight "first.weight" : tensor<32x200xf32>
  %0 = oar.transpose %first [1, 0] : tensor<32x200xf32> -> tensor<200x32xf32>
  %1 = oar.matmul %x, %0 : (tensor<4x200xf32>, tensor<200x32xf32>) -> tensor<4x32xf32>
  %second = oar.weight "second.weight" : tensor<200x32xf32>
  %2 = oar.matmul %x, %second : (tensor<4x200xf32>, tensor<200x32xf32>) -> tensor<4x32xf32>
  %3 = oar.mul %1, %2 : tensor<4x32xf32>
  %last = oar.weight "last.weight" : tensor<32x8xf32>
  %4 = oar.matmul %3, %last : (tensor<4x32xf32>, tensor<32x8xf32>) -> tensor<4x8xf32>
  return %4 : tensor<4x8xf32>
}
