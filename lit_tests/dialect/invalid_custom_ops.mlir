// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs a count from 2 to its 1 operands, but got 2}}
  %0 = oar.custom "a::b"(%x) {count = 2}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>, %i: tensor<4xi32>) {
  // expected-error @+1 {{has the index 2 among 2 results}}
  %0 = oar.custom "a::b"(%x, %i) {count = 2, index = 2}
      : (tensor<4xf32>, tensor<4xi32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>, %i: tensor<4xi32>) {
  // expected-error @+1 {{needs a result of the type 'tensor<4xi32>', but got 'tensor<4xf32>'}}
  %0 = oar.custom "a::b"(%x, %i) {count = 2, index = 1}
      : (tensor<4xf32>, tensor<4xi32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{has an index, but no count}}
  %0 = oar.custom "a::b"(%x) {index = 0}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs a prototype to make a call}}
  %0 = oar.custom "a::b"(%x) {library = "l"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs either a library or a CUDA source}}
  %0 = oar.custom "a::b"(%x) {prototype = "p"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs values for its prototype}}
  %0 = oar.custom "a::b"(%x) {prototype = "p", library = "l"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{passes buffer 2, but has only 2}}
  %0 = oar.custom "a::b"(%x) {prototype = "p", library = "l", values = [2]}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs a buffer's number, one size or a float}}
  %0 = oar.custom "a::b"(%x) {prototype = "p", library = "l", values = ["x"]}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs blocks and threads for CUDA}}
  %0 = oar.custom "a::b"(%x) {prototype = "p", cuda = "s", values = []}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 3 sizes of the grid, but got 1}}
  %0 = oar.custom "a::b"(%x) {prototype = "p", cuda = "s", values = [],
      blocks = #oar.sizes<1>, threads = array<i64: 1, 1, 1>}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs sizes of a block of at least 1}}
  %0 = oar.custom "a::b"(%x) {prototype = "p", cuda = "s", values = [],
      blocks = #oar.sizes<1, 1, 1>, threads = array<i64: 0, 1, 1>}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}
