// Products in which the data chooses each row's matrix, as in a mixture of experts.
include "oar/Base.td"

def RoutedMatmulOp : VerifiedOp<"routed_matmul"> {
  let summary = "Multiplies each row by the matrix that it has chosen";
  let description = [{
    `lhs` is `[m, k]`, `rhs` is `[experts, k, n]` and `choices` is `[m]`. The result is `[m, n]`. A
    row whose choice is out of range gives zeros. Types and `tf32` are as in `oar.matmul`.

    ```mlir
    %y = oar.routed_matmul %x, %w[%choices]
        : (tensor<6x8xf32>, tensor<4x8x16xf32>, tensor<6xi64>) -> tensor<6x16xf32>
    ```
  }];
  let arguments = (ins NumberTensor:$lhs, NumberTensor:$rhs, PositionTensor:$choices,
                       UnitAttr:$tf32);
  let results = (outs NumberTensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs `[` $choices `]` (`tf32` $tf32^)? attr-dict `:` functional-type(operands, results)
  }];
}

def RoutedOuterOp : VerifiedOp<"routed_outer"> {
  let summary = "For each expert, the sum of the outer products of the rows that have chosen it";
  let description = [{
    It is the gradient of `oar.routed_matmul` by its matrices. `lhs` is `[m, k]`, `rhs` is `[m, n]`
    and `choices` is `[m]`. The result is `[experts, k, n]`. A row whose choice is out of range
    counts for none. Types and `tf32` are as in `oar.matmul`.

    ```mlir
    %dw = oar.routed_outer %x, %dy by %choices
        : (tensor<6x8xf32>, tensor<6x16xf32>, tensor<6xi64>) -> tensor<4x8x16xf32>
    ```
  }];
  let arguments = (ins FloatTensor:$lhs, FloatTensor:$rhs, PositionTensor:$choices,
                       UnitAttr:$tf32);
  let results = (outs FloatTensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs `by` $choices (`tf32` $tf32^)? attr-dict `:` functional-type(operands, results)
  }];
}

def GroupedMatmulOp : VerifiedOp<"grouped_matmul"> {
  let summary = "`oar.routed_matmul`, with the rows of each matrix listed";
  let description = [{
    `order` lists each of the `m` rows once. Those from `ends[e - 1]`, or 0, up to `ends[e]` take
    matrix `e`, and those after the last end give zeros. Each result stays in its own row.

    No values make the op leave its operands: each end is clamped between the one before it and
    `m`, and each entry of `order` to a row. The result of a row that is not listed once is
    undefined.
  }];
  let arguments = (ins NumberTensor:$lhs, NumberTensor:$rhs, PositionTensor:$order,
                       PositionTensor:$ends, UnitAttr:$tf32);
  let results = (outs NumberTensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs `order` $order `ends` $ends (`tf32` $tf32^)? attr-dict `:`
    functional-type(operands, results)
  }];
}
