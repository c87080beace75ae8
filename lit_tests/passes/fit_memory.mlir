// RUN: oarlock opt %s --form-kernels --lower-to-linalg --fit-memory=target=simt \
// RUN:   --split-input-file | FileCheck %s

// The limit leaves no room for the first product to wait for the last, so it is made again.
// CHECK-LABEL: @forward(
// CHECK-SAME: oar.variant = {number = 0
// CHECK-COUNT-4: oar.launch @matmul
// CHECK-NEXT: %[[AGAIN:.*]] = oar.launch @matmul{{.*}}(%arg0, {{.*}}oar.recomputed
// CHECK-NEXT: oar.launch @matmul{{.*}}%[[AGAIN]]
!t = tensor<16x16xf32>
module attributes {oar.goal = {memory_limit = 5120, sizes = {}},
                   oar.training = "{\"optimizer\":{\"name\":\"sgd\"}}"} {
  func.func @forward(%x: !t) -> !t {
    %w = oar.state "w" : !t
    %0 = oar.matmul %x, %w : (!t, !t) -> !t
    %1 = oar.matmul %0, %w : (!t, !t) -> !t
    %2 = oar.matmul %1, %w : (!t, !t) -> !t
    %3 = oar.matmul %2, %w : (!t, !t) -> !t
    %4 = oar.matmul %3, %0 : (!t, !t) -> !t
    return %4 : !t
  }
}

// -----
// The step fits as it is. In its leaner variant the moment lives on the host.
// CHECK-LABEL: @forward(
// CHECK-NOT: oar.transfer
// CHECK-LABEL: @forward.variant1(
// CHECK: %[[MOMENT:.*]] = oar.state "w#exp_avg"{{.*}}oar.fallback
// CHECK: oar.transfer %[[MOMENT]] {overlapped}
// CHECK: %[[BACK:.*]] = oar.transfer {{.*}} {oar.fallback, overlapped}
// CHECK-NEXT: oar.await %[[BACK]]
// CHECK-NEXT: oar.update %[[MOMENT]] with %[[BACK]]
!t = tensor<16x16xf32>
module attributes {oar.goal = {memory_limit = 100000, sizes = {}},
                   oar.training = "{\"optimizer\":{\"name\":\"sgd\"}}"} {
  func.func @forward(%x: !t) {
    %m = oar.state "w#exp_avg" : !t
    %0 = oar.matmul %x, %x : (!t, !t) -> !t
    %1 = oar.matmul %0, %x : (!t, !t) -> !t
    %2 = oar.matmul %0, %1 : (!t, !t) -> !t
    %3 = oar.matmul %2, %m : (!t, !t) -> !t
    oar.update %m with %3 : !t
    return
  }
}
