// RUN: oarlock opt %s --split-batch | FileCheck %s --check-prefix=SPLIT
// RUN: oarlock opt %s --split-batch --propagate-shardings --partition --join-micro-batches | FileCheck %s

// SPLIT: oar.axis micro_batch_index size 3
// SPLIT: #oar.sharding<[{micro_batch_index, dp}, {}]>

// A sum over the batch runs on from one micro-batch to the next, and crosses the devices once.
// CHECK-NOT: oar.axis micro_batch_index
// CHECK: oar.dim micro_batch_index from 0 to 2
// CHECK: oar.slice %arg0 {{.*}}4*micro_batch_index{{.*}} -> tensor<2x8xf32>
// CHECK: %[[SO_FAR:.*]] = oar.running
// CHECK-NEXT: %[[SUM:.*]] = oar.add %[[SO_FAR]],
// CHECK-NEXT: %[[EACH:.*]] = oar.finish %[[SUM]] continuing %[[SO_FAR]]
// CHECK-NEXT: %[[TOTAL:.*]] = oar.instance 2 of %[[EACH]]
// CHECK-NEXT: oar.all_reduce sum %[[TOTAL]] over {dp}
module attributes {oar.pipelining = "{\"axis\":\"pp\",\"schedule\":\"1f1b\",\"micro_batches\":3,\"chunks\":1,\"stage_starts\":[]}"} {
  oar.axis dp size 2
  oar.axis pp size 2
  func.func @forward(%x: tensor<12x8xf32> {oar.sharding = #oar.sharding<[{dp}, {}]>}) -> tensor<8xf32> {
    %w = oar.weight "w" : tensor<8x8xf32>
    %0 = oar.matmul %x, %w : (tensor<12x8xf32>, tensor<8x8xf32>) -> tensor<12x8xf32>
    %1 = oar.reduce sum %0 over [0] : tensor<12x8xf32> -> tensor<8xf32>
    return %1 : tensor<8xf32>
  }
}
