// RUN: oarlock opt %s --npu-allocate | FileCheck %s
// RUN: not oarlock opt %s --npu-allocate=capacity=8192 2>&1 | FileCheck %s --check-prefix=SMALL

oar.dim n from 1 to 64 example 8

// SMALL: needs 12288 bytes of scratchpad, and the chip has 8192
module @code {
  // CHECK: npu.kernel @reuse ["n"] scratchpad 12288
  npu.kernel @reuse ["n"] {
    // CHECK-NEXT: npu.fill 1.{{.*}} at 0
    %one = npu.fill 1.0
    npu.loop "i" to <n> step 1 {
      // CHECK: npu.fill 2.{{.*}} at 4096
      %two = npu.fill 2.0
      // This is the last use of both, but the loop's next turn needs %one again.
      // CHECK-NEXT: npu.vector "add" {{.*}} at 4096
      %sum = npu.vector "add" %one, %two
      // CHECK-NEXT: npu.fill 3.{{.*}} at 8192
      %three = npu.fill 3.0
      npu.matmul %three, %three into %sum
    }
    // CHECK: npu.fill 4.{{.*}} at 0
    %four = npu.fill 4.0
  }
}
