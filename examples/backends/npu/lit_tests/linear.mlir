// RUN: oarlock opt %s --form-kernels --lower-to-linalg --npu-tile --npu-hoist | FileCheck %s

oar.dim n from 1 to 4096 example 128
!x = tensor<?x40xf32, #oar.sizes<n, 40>>
!y = tensor<?x70xf32, #oar.sizes<n, 70>>

// The bias is loaded once for all rows, and each loop's last tile is cut to what remains.
// CHECK:      npu.kernel @matmul_0 ["n"]
// CHECK-NEXT:   npu.loop "_i1" to <70> step 32
// CHECK-NEXT:     %[[BIAS:.*]] = npu.load buffer 2 offset <_i1> strides <0, 1>
// CHECK-NEXT:     npu.loop "_i0" to <n> step 32
// CHECK-NEXT:       %[[SUMS:.*]] = npu.fill 0.0
// CHECK-NEXT:       npu.loop "_i2" to <40> step 32
// CHECK-NEXT:         %[[X:.*]] = npu.load buffer 0 {{.*}} <min(-_i0 + n, 32), min(-_i2 + 40, 32)>
// CHECK-NEXT:         %[[W:.*]] = npu.load buffer 1 offset <_i1 + 70*_i2> strides <70, 1>
// CHECK-NEXT:         npu.matmul %[[X]], %[[W]] into %[[SUMS]]
// CHECK-NEXT:       }
// CHECK-NEXT:       %[[Y:.*]] = npu.vector "add" %[[SUMS]], %[[BIAS]]
// CHECK-NEXT:       npu.store %[[Y]] to buffer 3 offset <70*_i0 + _i1> strides <70, 1>
func.func @forward(%x: !x, %w: tensor<40x70xf32>, %bias: tensor<70xf32>) -> !y {
  %0 = oar.matmul %x, %w : (!x, tensor<40x70xf32>) -> !y
  %1 = oar.broadcast %bias to [1] : tensor<70xf32> -> !y
  %2 = oar.add %0, %1 : !y
  return %2 : !y
}
