// RUN: oarlock opt %s --form-kernels --lower-to-linalg > %t
// RUN: oarlock opt %t --lower-to-cuda | oarlock opt | FileCheck %s --check-prefix=SM90
// RUN: oarlock opt %t --lower-to-cuda='architecture=sm_120' | FileCheck %s --check-prefix=SM120
// RUN: oarlock opt %t --lower-to-gpu | FileCheck %s --check-prefix=SIMT

// SM90: oar.remarks = [{message = "widens E4M3 with E8M0 scales to bf16 in registers: the instructions for sm_90 lack that format"
// SM90: oar.extern "wgmma_fp8_gemm<Factor::e4m3, Factor::e4m3, 128, 256, 4, 1, 0>"
// SM90: oar.extern "scaled_mma_gemm<Codes<Factor::bf16, Factor::e4m3, Scale::e8m0, 32>,

// SM120-NOT: oar.remarks
// SM120: oar.extern "scaled_mma_gemm<Codes<Factor::e4m3, Factor::e4m3, Scale::f32, 128>,
// SM120: oar.extern "scaled_mma_gemm<Codes<Factor::e4m3, Factor::e4m3, Scale::e8m0, 32>,

// SIMT: message = "widens E4M3 to f32 in registers: it uses no tensor cores"
// SIMT-COUNT-2: gpu.func @scaled_matmul_{{.}}_simt_128x128

!codes = tensor<4096x512xf8E4M3FN>
!right = tensor<512x4096xf8E4M3FN>
!y = tensor<4096x4096xf32>
func.func @forward(%x: !codes, %w: !codes, %xs: tensor<4096x4xf32>, %ws: tensor<4x32xf32>,
                   %xe: tensor<4096x16xf8E8M0FNU>, %we: tensor<16x4096xf8E8M0FNU>) -> (!y, !y) {
  %t = oar.transpose %w [1, 0] : !codes -> !right
  %0 = "oar.scaled_matmul"(%x, %t, %xs, %ws) <{lhs_block = array<i64: 1, 128>, rhs_block = array<i64: 128, 128>}> : (!codes, !right, tensor<4096x4xf32>, tensor<4x32xf32>) -> !y
  %1 = "oar.scaled_matmul"(%x, %t, %xe, %we) <{lhs_block = array<i64: 1, 32>, rhs_block = array<i64: 32, 1>}> : (!codes, !right, tensor<4096x16xf8E8M0FNU>, tensor<16x4096xf8E8M0FNU>) -> !y
  return %0, %1 : !y, !y
}
