// RUN: oarlock opt %s --place-stages --partition --split-stages | FileCheck %s

// The first product is as much work as the other two. Both stages make the mask for themselves.
// CHECK: \22stage_starts\22:[\22b\22]
// CHECK-LABEL: @forward(
// CHECK: oar.weight "a"
// CHECK: oar.exp %arg1
// CHECK-NOT: oar.weight
// CHECK: %[[SENT:.*]] = oar.send %{{.*}} over {pp} from 0 to 1 channel 0 {oar.from_stage = 0 : i64, oar.part = "forward"}
// CHECK-NEXT: oar.await %[[SENT]]
// CHECK: %[[OUTPUT:.*]] = oar.recv over {pp} from 1 to 0 channel 1 delivery
// CHECK-NEXT: return %[[OUTPUT]]
// CHECK-LABEL: @forward.1(
// CHECK: oar.exp %arg1
// CHECK-NOT: oar.weight "a"
// CHECK: oar.recv over {pp} from 0 to 1 channel 0
// CHECK: oar.weight "b"
// CHECK: oar.weight "c"
// CHECK: oar.send %{{.*}} over {pp} from 1 to 0 channel 1 delivery
!t = tensor<256x256xf32>
module attributes {oar.pipelining = "{\"axis\":\"pp\",\"schedule\":\"1f1b\",\"micro_batches\":1,\"chunks\":1,\"stage_starts\":[]}"} {
  oar.axis pp size 2
  func.func @forward(%x: tensor<256x512xf32>, %m: !t) -> !t {
    %mask = oar.exp %m : !t
    %a = oar.weight "a" : tensor<512x256xf32>
    %0 = oar.matmul %x, %a : (tensor<256x512xf32>, tensor<512x256xf32>) -> !t
    %1 = oar.mul %0, %mask : !t
    %b = oar.weight "b" : !t
    %2 = oar.matmul %1, %b : (!t, !t) -> !t
    %c = oar.weight "c" : !t
    %3 = oar.matmul %2, %c : (!t, !t) -> !t
    %4 = oar.mul %3, %mask : !t
    return %4 : !t
  }
}
