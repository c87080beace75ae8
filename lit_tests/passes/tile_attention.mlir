// RUN: oarlock opt %s --split-input-file --tile-attention | FileCheck %s
// RUN: oarlock opt %s --split-input-file --tile-attention --form-kernels | FileCheck %s --check-prefix=KERNEL

!t = tensor<2x3x640x8xf32>
// The tiles of a causal mask follow from their numbers, and the kernel transposes its result.
// CHECK-NOT: oar.reduce
// CHECK: oar.flash {{.*}} tiles {{.*}} order [0, 2, 1] : ({{.*}}tensor<2x3x10x10xi8>) -> tensor<2x640x3x8xf32>
// CHECK-NEXT: return

// No kernel gives a dense mask.
// KERNEL: func.func @forward
// KERNEL-NOT: 640x640
// KERNEL: return
func.func @forward(%x: !t) -> tensor<2x640x3x8xf32> {
  %0 = oar.attention %x, %x, %x scale 1.0 causal : (!t, !t, !t) -> !t
  %1 = oar.transpose %0 [0, 2, 1, 3] : !t -> tensor<2x640x3x8xf32>
  return %1 : tensor<2x640x3x8xf32>
}

// -----

oar.dim keys from 1 to 8192 example 100
!q = tensor<2x1x8xf32>
!k = tensor<2x?x8xf32, #oar.sizes<2, keys, 8>>
// CHECK: oar.flash {{.*}} parts [max(1, min(8, floordiv(keys, 256)))]
// CHECK: oar.reduce max
func.func @forward(%q: !q, %k: !k) -> !q {
  %0 = oar.attention %q, %k, %k scale 1.0 : (!q, !k, !k) -> !q
  return %0 : !q
}

// -----

!t = tensor<16x640x8xf32>
!r = tensor<16x640x1xf32>
// Attention gives its statistics too, and the gradients share its tiles.
// CHECK: %[[STATISTICS:.*]] = oar.flash {{.*}} tiles %[[TILES:[0-9]+]] {{.*}} statistics
// CHECK-NEXT: oar.flash {{.*}} tiles %[[TILES]]
// CHECK-NEXT: oar.flash_gradient "query" {{.*}}%[[STATISTICS]] {{.*}} tiles %[[TILES]]
// CHECK-NEXT: oar.flash_gradient "key" {{.*}}%[[STATISTICS]] {{.*}} order [1, 0]
// CHECK-NEXT: return

// KERNEL: :2 = oar.launch @flash_{{[0-9]}}
// KERNEL-NEXT: :2 = oar.launch @flash_gradient_
// KERNEL-NEXT: return
func.func @forward(%x: !t, %dy: !t, %r: !r) -> (!t, !t, tensor<640x16x8xf32>) {
  %0 = oar.attention %x, %x, %x scale 1.0 causal : (!t, !t, !t) -> !t
  %1 = oar.attention_gradient "query" %x, %x, %x, %dy, %r scale 1.0 causal : (!t, !t, !t, !t, !r) -> !t
  %2 = oar.attention_gradient "key" %x, %x, %x, %dy, %r scale 1.0 causal : (!t, !t, !t, !t, !r) -> !t
  %3 = oar.transpose %2 [1, 0, 2] : !t -> tensor<640x16x8xf32>
  return %0, %1, %3 : !t, !t, tensor<640x16x8xf32>
}

// -----

!t = tensor<2x640x8xf32>
!r = tensor<2x640x1xf32>
// CHECK: a gradient repeats its attention
// CHECK: oar.flash {{.*}} statistics
// CHECK-NEXT: oar.flash_gradient "query" {{.*}} parts [2]
// CHECK-NEXT: oar.reduce sum
func.func @forward(%x: !t, %dy: !t, %r: !r) -> !t {
  %0 = oar.attention_gradient "query" %x, %x, %x, %dy, %r scale 1.0 : (!t, !t, !t, !t, !r) -> !t
  return %0 : !t
}
