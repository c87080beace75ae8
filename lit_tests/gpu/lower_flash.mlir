// RUN: oarlock opt %s --tile-attention --form-kernels --lower-to-linalg > %t
// RUN: oarlock opt %t --lower-to-gpu | FileCheck %s --check-prefixes=CHECK,SIMT
// RUN: oarlock opt %t --lower-to-cuda='architecture=sm_80' | FileCheck %s --check-prefixes=CHECK,MMA
// RUN: oarlock opt %t --lower-to-cuda | oarlock opt | FileCheck %s --check-prefixes=CHECK,WGMMA

oar.dim n from 1 to 4096 example 128
!x = tensor<8x?x128xbf16, #oar.sizes<8, n, 128>>

// CHECK: gpu.func @flash_0_few
// CHECK: gpu.shuffle xor

// SIMT: gpu.func @flash_0_simt_64x64
// SIMT: vector.fma

// MMA: gpu.func @flash_0_mma_128x64
// MMA: oar.extern "mma_flash<Factor::bf16, Major::k, Major::k, Major::mn, 128, 64, 128, 128, 1, false>"
// MMA-COUNT-3: oar.extern "copy_async"

// WGMMA: gpu.func @flash_0_wgmma_128x128({{.*}}oar.persistent{{.*}}oar.tensor_maps
// WGMMA: oar.extern "wgmma_flash<Factor::bf16, Major::k, Major::k, Major::mn, 128, 128, 128, 128, 1, 2>"
func.func @forward(%q: !x, %k: !x, %v: !x) -> !x {
  %0 = oar.attention %q, %k, %v scale 0.125 : (!x, !x, !x) -> !x
  return %0 : !x
}
