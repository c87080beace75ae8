// Ops whose operands and result all have one shape.
include "oar/Base.td"

class UnaryOp<string mnemonic, Type type, string what>
    : OarOp<mnemonic, [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = what;
  let arguments = (ins type:$input);
  let results = (outs type:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

class BinaryOp<string mnemonic, Type type, string what, list<Trait> traits = []>
    : OarOp<mnemonic, traits # [Pure, AllTypesMatch<["lhs", "rhs", "result"]>]> {
  let summary = what;
  let arguments = (ins type:$lhs, type:$rhs);
  let results = (outs type:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
}

def NegOp : UnaryOp<"neg", NumberTensor, "Negation">;
def AbsOp : UnaryOp<"abs", NumberTensor, "Absolute value">;
def NotOp : UnaryOp<"not", BitsTensor, "Logical or bitwise complement">;
def FloorOp : UnaryOp<"floor", FloatTensor, "Rounds down">;
def RoundOp : UnaryOp<"round", FloatTensor, "Rounds to the nearest integer, ties to even">;
def RoundTf32Op : UnaryOp<"round_tf32", SizedTensorOf<[F32], "f32">,
                          "Rounds to 10 bits of mantissa, ties away from zero">;
def FiniteOp : UnaryOp<"finite", FloatTensor, "The input; NaN or infinity fails the call">;
def SqrtOp : UnaryOp<"sqrt", FloatTensor, "Square root">;
def ExpOp : UnaryOp<"exp", FloatTensor, "Exponential">;
def Expm1Op : UnaryOp<"expm1", FloatTensor, "`exp(x) - 1`, accurate near zero">;
def LogOp : UnaryOp<"log", FloatTensor, "Natural logarithm">;
def Log1pOp : UnaryOp<"log1p", FloatTensor, "`log(1 + x)`, accurate near zero">;
def SinOp : UnaryOp<"sin", FloatTensor, "Sine">;
def CosOp : UnaryOp<"cos", FloatTensor, "Cosine">;
def TanhOp : UnaryOp<"tanh", FloatTensor, "Hyperbolic tangent">;
def ErfOp : UnaryOp<"erf", FloatTensor, "Error function">;

def AddOp : BinaryOp<"add", NumberTensor, "Addition; integers wrap">;
def SubOp : BinaryOp<"sub", NumberTensor, "Subtraction; integers wrap">;
def MulOp : BinaryOp<"mul", NumberTensor, "Multiplication; integers wrap">;
def DivOp : BinaryOp<"div", NumberTensor,
                     "Division; integers round toward zero, and a zero divisor fails the call">;
def RemOp : BinaryOp<"rem", NumberTensor,
                     "Remainder with the dividend's sign; an integer zero divisor fails the call">;
def PowOp : BinaryOp<"pow", NumberTensor, "Power; integer results round toward zero">;
def Atan2Op : BinaryOp<"atan2", FloatTensor, "The angle of the point (rhs, lhs)">;
def CopySignOp : BinaryOp<"copysign", FloatTensor, "The magnitude of lhs with the sign of rhs">;
def MaxOp : BinaryOp<"max", AnyOarTensor, "The larger operand, or NaN if either is">;
def MinOp : BinaryOp<"min", AnyOarTensor, "The smaller operand, or NaN if either is">;
def AndOp : BinaryOp<"and", BitsTensor, "Logical or bitwise and">;
def OrOp : BinaryOp<"or", BitsTensor, "Logical or bitwise or">;
def XorOp : BinaryOp<"xor", BitsTensor, "Logical or bitwise exclusive or">;
def ShlOp : BinaryOp<"shl", IntegerTensor, "Left shift; a count out of range shifts every bit out">;
def ShrOp : BinaryOp<"shr", IntegerTensor,
                     "Right shift, keeping the sign; a count out of range shifts every bit out">;
def ThreefryOp : BinaryOp<"threefry", SizedTensorOf<[UI64], "ui64">,
                          "Random bits: Threefry-2x32-20 of the counter rhs, under the key lhs">;

def CompareOp : OarOp<"compare", [Pure, AllTypesMatch<["lhs", "rhs"]>,
    TypesMatchWith<"the result is bool, in the operands' shape", "lhs", "result",
                   "boolLike($_self)">]> {
  let summary = "Comparison; with NaN only `ne` holds";
  let arguments = (ins OneOf<["eq", "ne", "lt", "le", "gt", "ge"]>:$predicate,
                       AnyOarTensor:$lhs, AnyOarTensor:$rhs);
  let results = (outs BoolTensor:$result);
  let assemblyFormat = "custom<Word>($predicate) $lhs `,` $rhs attr-dict `:` type($lhs)";
}

def SelectOp : OarOp<"select", [Pure, AllTypesMatch<["on_true", "on_false", "result"]>,
    TypesMatchWith<"the condition is bool, in the result's shape", "result", "condition",
                   "boolLike($_self)">]> {
  let summary = "Chooses between two tensors, element by element";
  let arguments = (ins BoolTensor:$condition, AnyOarTensor:$on_true, AnyOarTensor:$on_false);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$condition `,` $on_true `,` $on_false attr-dict `:` type($result)";
}

def CastOp : VerifiedOp<"cast"> {
  let summary = "Converts to another element type";
  let description = [{
    Floats round to nearest, ties to even, and reach types narrower than `f32` by way of `f32`.
    Floats with an infinity overflow to it, and the others saturate. `f4E2M1FN` has no NaN, and takes
    6 for it. `f8E8M0FNU`, which is for scales, rounds the magnitude up. A float becomes an integer
    by rounding toward zero. Anything but zero becomes true.
  }];
  let arguments = (ins AnyOarTensor:$input);
  let results = (outs AnyOarTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

def BitcastOp : VerifiedOp<"bitcast"> {
  let summary = "The same bits as another type of the same width";
  let description = "`f4E2M1FN` may also become the low half of a `ui8`.";
  let arguments = (ins NumberTensor:$input);
  let results = (outs NumberTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}
