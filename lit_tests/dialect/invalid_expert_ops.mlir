// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @no_stack(%x: tensor<6x8xf32>, %w: tensor<8x3xf32>, %c: tensor<6xi64>) {
  // expected-error @+1 {{needs a matrix and a stack of them, but got [6, 8] and [8, 3]}}
  %0 = oar.routed_matmul %x, %w[%c] : (tensor<6x8xf32>, tensor<8x3xf32>, tensor<6xi64>) -> tensor<6x3xf32>
  return
}

// -----

func.func @depth(%x: tensor<6x8xf32>, %w: tensor<4x7x3xf32>, %c: tensor<6xi64>) {
  // expected-error @+1 {{needs matrices of shape [4, 8, 3], but got [4, 7, 3]}}
  %0 = oar.routed_matmul %x, %w[%c] : (tensor<6x8xf32>, tensor<4x7x3xf32>, tensor<6xi64>) -> tensor<6x3xf32>
  return
}

// -----

func.func @choices(%x: tensor<6x8xf32>, %w: tensor<4x8x3xf32>, %c: tensor<4xi64>) {
  // expected-error @+1 {{needs choices of shape [6], but got [4]}}
  %0 = oar.routed_matmul %x, %w[%c] : (tensor<6x8xf32>, tensor<4x8x3xf32>, tensor<4xi64>) -> tensor<6x3xf32>
  return
}

// -----

func.func @order(%x: tensor<6x8xf32>, %w: tensor<4x8x3xf32>, %e: tensor<4xi64>) {
  // expected-error @+1 {{needs an order of shape [6], but got [4]}}
  %0 = oar.grouped_matmul %x, %w order %e ends %e
      : (tensor<6x8xf32>, tensor<4x8x3xf32>, tensor<4xi64>, tensor<4xi64>) -> tensor<6x3xf32>
  return
}

// -----

func.func @ends(%x: tensor<6x8xf32>, %w: tensor<4x8x3xf32>, %o: tensor<6xi64>) {
  // expected-error @+1 {{needs ends of shape [4], but got [6]}}
  %0 = oar.grouped_matmul %x, %w order %o ends %o
      : (tensor<6x8xf32>, tensor<4x8x3xf32>, tensor<6xi64>, tensor<6xi64>) -> tensor<6x3xf32>
  return
}

// -----

oar.axis ep size 2
func.func @no_rows(%x: tensor<2xf32>, %counts: tensor<2x1xi64>) {
  // expected-error @+1 {{needs blocks of rows, but got [2]}}
  %0, %1 = oar.ragged_all_to_all %x counts %counts over {ep} : tensor<2xf32>, tensor<2x1xi64>
  return
}

// -----

oar.axis ep size 2
func.func @counts(%x: tensor<2x5xf32>, %counts: tensor<3x1xi64>) {
  // expected-error @+1 {{needs a row of counts for each device, but got [3, 1]}}
  %0, %1 = oar.ragged_all_to_all %x counts %counts over {ep} : tensor<2x5xf32>, tensor<3x1xi64>
  return
}

// -----

func.func @outer_rank(%x: tensor<6x8xf32>, %dy: tensor<6x3xf32>, %c: tensor<6xi64>) {
  // expected-error @+1 {{needs rows, and gives a stack of matrices}}
  %0 = oar.routed_outer %x, %dy by %c : (tensor<6x8xf32>, tensor<6x3xf32>, tensor<6xi64>) -> tensor<8x3xf32>
  return
}

// -----

func.func @outer_rows(%x: tensor<6x8xf32>, %dy: tensor<5x3xf32>, %c: tensor<6xi64>) {
  // expected-error @+1 {{needs second rows}}
  %0 = oar.routed_outer %x, %dy by %c : (tensor<6x8xf32>, tensor<5x3xf32>, tensor<6xi64>) -> tensor<4x8x3xf32>
  return
}

// -----

func.func @outer_choices(%x: tensor<6x8xf32>, %dy: tensor<6x3xf32>, %c: tensor<5xi64>) {
  // expected-error @+1 {{needs choices}}
  %0 = oar.routed_outer %x, %dy by %c : (tensor<6x8xf32>, tensor<6x3xf32>, tensor<5xi64>) -> tensor<4x8x3xf32>
  return
}
