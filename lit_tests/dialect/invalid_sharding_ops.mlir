// RUN: oarlock opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{declares x twice}}
oar.axis x size 2
oar.axis x size 3

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{uses the axis "y", which the mesh lacks}}
  %0 = oar.shard %a as <[{y}, {}]> : tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{uses the axis "x" twice}}
  %0 = oar.shard %a as <[{x}, {}] pending sum {x}> : tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs 2 dimensions in its sharding, but got 1}}
  %0 = oar.exp %a {oar.sharding = #oar.sharding<[{x}]>} : tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{splits runs that do not divide the size 6}}
  %0 = oar.shard %a as <[{}, {x : 4}]> : tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has chunks of 2, which do not cover 6}}
  %0 = oar.shard %a as <[{}, {x : 6 by 2}]> : tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{has the unknown pending reduction mean}}
  %0 = oar.shard %a as <[{}, {}] pending mean {x}> : tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a result of shape [2, 4, 6], but got [8, 6]}}
  %0 = oar.all_gather %a over {x} : tensor<4x6xf32> -> tensor<8x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a row for each of 2 devices, but got [4, 6]}}
  %0 = oar.reduce_scatter sum %a over {x} : tensor<4x6xf32> -> tensor<6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs a row for each of 2 devices, but got [4, 6]}}
  %0 = oar.all_to_all %a over {x} : tensor<4x6xf32> -> tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{uses the axis "x" twice}}
  %0 = oar.all_reduce max %a over {x, x} : tensor<4x6xf32> -> tensor<4x6xf32>
  return
}

// -----

oar.axis x size 2
func.func @f(%a: tensor<4x6xf32>) {
  // expected-error @+1 {{needs elements of type}}
  %0 = oar.permute %a over {x} by 1 cyclic : tensor<4x6xf32> -> tensor<4x6xi32>
  return
}
