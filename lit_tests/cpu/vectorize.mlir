// RUN: oarlock opt %s --form-kernels --lower-to-linalg --cpu-vectorize=processor=x86-64-v3 > %t
// RUN: FileCheck %s < %t
// RUN: oarlock opt %t --cpu-to-llvm | FileCheck %s --check-prefix=LLVM

oar.dim n from 1 to 4096 example 128
!x = tensor<?x64xf32, #oar.sizes<n, 64>>
!v = tensor<?xf32, #oar.sizes<n>>

// CHECK: func.func private @matmul_0({{.*}}scalars = #oar.sizes<n>{{.*}}work =
// CHECK: module @code

// CHECK-LABEL: func.func private @matmul_0.body
// CHECK-COUNT-12: vector.fma {{.*}} : vector<8xf32>

// The tail is one more vector, under a mask, and exp is no call.
// CHECK-LABEL: func.func private @exp_1.body
// CHECK-NOT: math.exp
// CHECK: llvm.store {{.*}} vector<16xf32>
// CHECK: llvm.intr.masked.load
// CHECK: llvm.intr.masked.store

// LLVM: llvm.func @matmul_0(%{{.*}}: !llvm.ptr, %{{.*}}: !llvm.ptr, %{{.*}}: i64, %{{.*}}: i64, %{{.*}}: !llvm.ptr, %{{.*}}: !llvm.ptr)
// LLVM-NOT: {{scf\.|vector\.|arith\.}}
func.func @forward(%x: !x, %w: tensor<64x64xf32>, %v: !v) -> (!x, !v) {
  %0 = oar.matmul %x, %w : (!x, tensor<64x64xf32>) -> !x
  %1 = oar.exp %v : !v
  return %0, %1 : !x, !v
}
