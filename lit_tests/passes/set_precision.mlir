// RUN: oarlock opt %s --set-precision=precision=bf16 | FileCheck %s --check-prefix=BF16
// RUN: oarlock opt %s --set-precision=precision=tf32 | FileCheck %s --check-prefix=TF32
// RUN: oarlock opt %s --set-precision=precision=f32 | FileCheck %s --check-prefix=F32
// RUN: not oarlock opt %s --set-precision=precision=f7 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// Factors are narrow, while sums and the softmax are wide. Inputs and outputs keep their types.
// BF16: @forward(%arg0: tensor<4x8xf32>, %arg1: tensor<4xf16>) -> (tensor<4x8xf32>, tensor<4xf16>)
// BF16: oar.matmul {{.*}} (tensor<4x8xbf16>, tensor<8x8xbf16>) -> tensor<4x8xf32>
// BF16: oar.softmax {{.*}} tensor<4x8xf32>

// TF32-COUNT-2: oar.round_tf32
// TF32: oar.matmul {{.*}}tf32
// TF32-NOT: oar.round_tf32

// F32: oar.matmul {{.*}} (tensor<4x8xf32>, tensor<8x8xf32>)
// F32: oar.exp {{.*}} tensor<4xf32>

// UNKNOWN: unknown precision 'f7'; choose from f32, tf32, bf16, f16
func.func @forward(%x: tensor<4x8xf32>, %h: tensor<4xf16>) -> (tensor<4x8xf32>, tensor<4xf16>) {
  %w = oar.weight "w" : tensor<8x8xf32>
  %0 = oar.matmul %x, %w : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  %1 = oar.softmax %0 along 1 : tensor<4x8xf32>
  %2 = oar.exp %h : tensor<4xf16>
  return %1, %2 : tensor<4x8xf32>, tensor<4xf16>
}
