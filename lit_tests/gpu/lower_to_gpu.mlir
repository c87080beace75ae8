// RUN: oarlock opt %s --form-kernels --lower-to-linalg > %t
// RUN: oarlock opt %t --lower-to-gpu | FileCheck %s --check-prefixes=CHECK,SIMT,WARP32
// RUN: oarlock opt %t --lower-to-gpu='warp-size=64' | FileCheck %s --check-prefixes=CHECK,SIMT,WARP64
// RUN: oarlock opt %t --lower-to-gpu='shuffles=0' | FileCheck %s --check-prefixes=CHECK,SIMT,SHARED
// RUN: oarlock opt %t --lower-to-cuda='architecture=sm_80' | FileCheck %s --check-prefixes=CHECK,MMA
// RUN: oarlock opt %t --lower-to-cuda | oarlock opt | FileCheck %s --check-prefixes=CHECK,WGMMA
// RUN: not oarlock opt %t --lower-to-gpu='warp-size=48' 2>&1 | FileCheck %s --check-prefix=BAD

oar.dim n from 1 to 65536 example 128
!x = tensor<?x256xbf16, #oar.sizes<n, 256>>
!y = tensor<?x256xf32, #oar.sizes<n, 256>>
!v = tensor<?xf32, #oar.sizes<n>>

// CHECK: func.func private @matmul_0({{.*}}symbol = "matmul_0_vector"
// CHECK: gpu.module @code
// CHECK: gpu.func @matmul_0_vector

// SIMT: gpu.func @matmul_0_simt_128x128
// SIMT-COUNT-16: vector.fma {{.*}} : vector<4xf32>
// SIMT: gpu.func @matmul_0_simt_64x64

// MMA: gpu.func @matmul_0_mma_128x128
// MMA: oar.extern "mma_gemm<Factor::bf16, Major::k, Major::mn, 128, 128, 3>"
// MMA-COUNT-2: oar.extern "copy_async"

// WGMMA: gpu.func @matmul_0_wgmma_128x256({{.*}}oar.persistent{{.*}}oar.tensor_maps
// WGMMA: oar.extern "wgmma_gemm<Factor::bf16, Major::k, Major::mn, 128, 256, 4>"

// CHECK: gpu.func @reduce_1
// CHECK: llvm.load {{.*}}alignment = 16{{.*}} vector<4xf32>
// WARP32-COUNT-5: gpu.shuffle xor
// WARP32-NOT: gpu.shuffle
// WARP64-COUNT-6: gpu.shuffle xor
// WARP64-NOT: gpu.barrier
// SHARED-NOT: gpu.shuffle
// SHARED: gpu.barrier
// CHECK: gpu.return

// BAD: a warp size that divides 256
func.func @forward(%x: !x, %w: tensor<256x256xbf16>, %y: !y) -> (!x, !v) {
  %0 = oar.matmul %x, %w : (!x, tensor<256x256xbf16>) -> !x
  %1 = oar.reduce sum %y over [1] : !y -> !v
  return %0, %1 : !x, !v
}
