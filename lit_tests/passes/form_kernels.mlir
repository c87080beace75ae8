// RUN: oarlock opt %s --decompose --form-kernels --split-input-file | FileCheck %s

!m = tensor<8x8xf32>

// Two equal layers share their kernels: a matmul with its view and epilogue, and a whole norm.
// CHECK-LABEL: func.func private @matmul_0
// CHECK-NEXT: oar.transpose
// CHECK-NEXT: oar.matmul
// CHECK-NEXT: oar.tanh
// CHECK-NEXT: return
// CHECK-LABEL: func.func private @reduce_1
// CHECK-COUNT-2: oar.reduce sum
// CHECK-LABEL: @forward
// CHECK-NEXT: oar.launch @matmul_0(%arg1, %arg0)
// CHECK-NEXT: oar.launch @reduce_1
// CHECK-NEXT: oar.launch @matmul_0(%arg2,
// CHECK-NEXT: oar.launch @reduce_1
// CHECK-NEXT: return
func.func @forward(%x: !m, %a: !m, %b: !m) -> !m {
  %0 = oar.transpose %a [1, 0] : !m -> !m
  %1 = oar.matmul %x, %0 : (!m, !m) -> !m
  %2 = oar.tanh %1 : !m
  %3 = oar.layer_norm %2 over [1] epsilon 0.1 : !m
  %4 = oar.transpose %b [1, 0] : !m -> !m
  %5 = oar.matmul %3, %4 : (!m, !m) -> !m
  %6 = oar.tanh %5 : !m
  %7 = oar.layer_norm %6 over [1] epsilon 0.1 : !m
  return %7 : !m
}

// -----
!m = tensor<8x8xf32>

// Fused, the exp would be computed again for each row.
// CHECK-LABEL: @forward
// CHECK-NEXT: oar.launch @exp_0
// CHECK-NEXT: oar.launch @add_1
func.func @forward(%x: !m, %v: tensor<8xf32>) -> !m {
  %0 = oar.exp %v : tensor<8xf32>
  %1 = oar.broadcast %0 to [1] : tensor<8xf32> -> !m
  %2 = oar.add %x, %1 : !m
  return %2 : !m
}

// -----
// The gather is computed whole, so that an index outside the slice is still checked.
// CHECK-LABEL: @forward
// CHECK-NEXT: oar.launch @gather_0({{.*}}) {checks = [{kind = "index", where = "aten.index in embed (m.py:3)"}]}
// CHECK-NEXT: oar.launch @slice_1
func.func @forward(%x: tensor<9xf32>, %i: tensor<4xi64>) -> tensor<1xf32> {
  %0 = oar.gather %x[%i] axes [-1] : (tensor<9xf32>, tensor<4xi64>) -> tensor<4xf32> loc("embed"("aten.index"("m.py":3:0)))
  %1 = oar.slice %0 from [0] by [1] : tensor<4xf32> -> tensor<1xf32>
  return %1 : tensor<1xf32>
}
