// RUN: oarlock opt %s --place-stages --split-batch --propagate-shardings --partition \
// RUN:   --join-micro-batches --split-stages --form-kernels --lower-to-linalg --schedule-pipeline > %t
// RUN: FileCheck %s < %t
// RUN: not oarlock opt %t --plan-memory --check-stages 2>&1 | FileCheck %s --check-prefix=LIMIT

// Only the first stage's kernel needs to know its micro-batch. A send travels during the next one.
// CHECK-LABEL: @forward(
// CHECK: %[[FIRST:.*]] = oar.launch {{.*}}oar.micro_batch = 0
// CHECK-NEXT: %[[SENT:.*]] = oar.send %[[FIRST]] over {pp} from 0 to 1 channel 0 overlapped
// CHECK-NEXT: %[[SECOND:.*]] = oar.launch {{.*}}oar.micro_batch = 1
// CHECK-NEXT: oar.send %[[SECOND]] over {pp} from 0 to 1 channel 0 overlapped
// CHECK-NEXT: oar.await %[[SENT]]
// CHECK-LABEL: @forward.1(
// CHECK-COUNT-2: oar.recv over {pp} from 0 to 1 channel 0 overlapped
// CHECK-NOT: oar.micro_batch
// CHECK: oar.send {{.*}} delivery overlapped

// LIMIT: the pipeline needs {{[0-9]+}} bytes at pp=0 (256 of weights and state, {{.*}} limit of 300 bytes
!t = tensor<4x8xf32>
module attributes {oar.goal = {memory_limit = 300, sizes = {}}, oar.pipelining = "{\"axis\":\"pp\",\"schedule\":\"gpipe\",\"micro_batches\":2,\"chunks\":1,\"stage_starts\":[]}"} {
  oar.axis pp size 2
  func.func @forward(%x: !t) -> !t {
    %a = oar.weight "a" : tensor<8x8xf32>
    %0 = oar.matmul %x, %a : (!t, tensor<8x8xf32>) -> !t
    %b = oar.weight "b" : tensor<8x8xf32>
    %1 = oar.matmul %0, %b : (!t, tensor<8x8xf32>) -> !t
    return %1 : !t
  }
}
