// RUN: oarlock opt %s --propagate-shardings --partition --predict-cost | FileCheck %s

// Half of the matrix is 2,000,000 bytes. With 4,000 of input and 2,000 of output it is read in
// 200.6 us. Gathering takes 10 us, and 0.5 us to send 2,000 bytes.
// CHECK: oar.prediction = "{{.*}}\22seconds\22: 0.000211{{1|09999[0-9]*|10000[0-9]*}}, {{.*}}\22weight_bytes\22: 2000000,
oar.axis tp size 2
func.func @forward(%x: tensor<1x1000xf32>) -> tensor<1x1000xf32> {
  %w = oar.weight "w" {oar.sharding = #oar.sharding<[{}, {tp}]>} : tensor<1000x1000xf32>
  %0 = oar.matmul %x, %w : (tensor<1x1000xf32>, tensor<1000x1000xf32>) -> tensor<1x1000xf32>
  return %0 : tensor<1x1000xf32>
}
