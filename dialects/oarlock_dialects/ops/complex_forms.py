"""How each op on complex values is built from ops on their parts. Any other op is refused.

Derivatives need no rules here: those of the parts, joined, are PyTorch's convention.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from oarlock_dialects import complexes, dtypes
from oarlock_dialects.complexes import is_complex
from oarlock_dialects.dtypes import DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.formulas import Term
from oarlock_dialects.operations import COMPLEX_FORMS, build
from oarlock_dialects.ops.sources import full, splat_value
from oarlock_dialects.sizes import Size

# Whole powers up to this one are products, which are exact where the logarithm's are not.
_LONGEST_PRODUCT = 64


@dataclass(frozen=True)
class _Parts:
    real: Term
    imag: Term

    @staticmethod
    def of(value: ir.Value) -> _Parts:
        return _Parts(*map(Term, complexes.parts(value)))

    def joined(self) -> ir.Value:
        return complexes.join(self.real.value, self.imag.value)

    def is_real(self) -> bool:
        return splat_value(self.imag.value) == 0

    def is_zero(self) -> Term:
        return self.real.equals(0) & self.imag.equals(0)

    def like(self, number: float) -> _Parts:
        return _Parts(self.real.like(number), self.real.like(0))

    def where(self, condition: Term, otherwise: _Parts) -> _Parts:
        real = self.real.where(condition, otherwise.real)
        return _Parts(real, self.imag.where(condition, otherwise.imag))

    def times(self, other: _Parts, multiply: Callable[[Term, Term], Term] = Term.__mul__) -> _Parts:
        """A real factor costs half as much, and does not make NaN of an infinity."""
        real = multiply(self.real, other.real)
        if self.is_real():
            imag = real.like(0) if other.is_real() else multiply(self.real, other.imag)
            return _Parts(real, imag)
        imag = multiply(self.imag, other.real)
        if other.is_real():
            return _Parts(real, imag)
        return _Parts(
            real - multiply(self.imag, other.imag), imag + multiply(self.real, other.imag)
        )


def _constant(term: Term) -> Term:
    return term.apply("stop_gradient")


def _scale(z: _Parts) -> Term:
    """A divisor that keeps squares in range. It cancels, so derivatives may ignore it."""
    larger = _constant(z.real.apply("abs").apply("max", z.imag.apply("abs")))
    return larger.where((larger > 0) & (larger < math.inf), 1)


def _magnitude(z: _Parts) -> Term:
    """Its slope at 0 is 0."""
    scale, is_other = _scale(z), ~z.is_zero()
    a, b = z.real / scale, z.imag / scale
    return (scale * (a * a + b * b).where(is_other, 1).apply("sqrt")).where(is_other)


def _angle(z: _Parts) -> Term:
    """Its slope at 0 is 0."""
    is_other = ~z.is_zero()
    run = z.real.where(is_other, z.real.like(1).apply("copysign", z.real))
    return z.imag.where(is_other, _constant(z.imag)).apply("atan2", run)


def magnitude(value: ir.Value) -> ir.Value:
    return _magnitude(_Parts.of(value)).value


def angle(value: ir.Value) -> ir.Value:
    return _angle(_Parts.of(value)).value


def _divide(z: _Parts, w: _Parts) -> _Parts:
    if w.is_real():
        return _Parts(z.real / w.real, z.imag / w.real)
    scale = _scale(w)
    c, d = w.real / scale, w.imag / scale
    product, divisor = z.times(_Parts(c, -d)), c * w.real + d * w.imag
    return _Parts(product.real / divisor, product.imag / divisor)


def _exp(z: _Parts) -> _Parts:
    size = z.real.apply("exp")
    return _Parts(size * z.imag.apply("cos"), size * z.imag.apply("sin"))


def _log(z: _Parts) -> _Parts:
    return _Parts(_magnitude(z).apply("log"), _angle(z))


def _sqrt(z: _Parts) -> _Parts:
    """The larger part comes from a sum that cannot cancel, and the smaller from that."""
    is_left = z.real < 0
    large = (_magnitude(z) * 0.5 + (-z.real).where(is_left, z.real) * 0.5).apply("sqrt")
    small = z.imag / (large + large).where(large.differs(0), 1)
    sign = large.like(1).apply("copysign", z.imag)
    return _Parts(small * sign, large * sign).where(is_left, _Parts(large, small))


def _sinh_and_cosh(x: Term) -> tuple[Term, Term]:
    up, down = x.apply("expm1"), (-x).apply("expm1")
    return (up - down) * 0.5, (up + down) * 0.5 + 1


def _sin(z: _Parts) -> _Parts:
    sinh, cosh = _sinh_and_cosh(z.imag)
    return _Parts(z.real.apply("sin") * cosh, z.real.apply("cos") * sinh)


def _cos(z: _Parts) -> _Parts:
    sinh, cosh = _sinh_and_cosh(z.imag)
    return _Parts(z.real.apply("cos") * cosh, -z.real.apply("sin") * sinh)


def _tanh(z: _Parts) -> _Parts:
    bounded, cos, sin = z.real.apply("tanh"), z.imag.apply("cos"), z.imag.apply("sin")
    return _divide(_Parts(bounded * cos, sin), _Parts(cos, bounded * sin))


def _whole_power(z: _Parts, count: int) -> _Parts:
    if count < 0:
        return _divide(z.like(1), _whole_power(z, -count))
    if count < 2:
        return z if count else z.like(1)
    even = _whole_power(z.times(z), count // 2)
    return even.times(z) if count % 2 else even


def _power(z: _Parts, w: _Parts) -> _Parts:
    known = splat_value(w.real.value) if w.is_real() else None
    if known is not None and abs(known) <= _LONGEST_PRODUCT and known == int(known):
        return _whole_power(z, int(known))
    if known == 0.5:
        return _sqrt(z)
    vanishes = z.is_zero() & (w.real > 0)
    is_plain = ~vanishes & ~(z.is_zero() & w.is_zero())
    return z.like(0).where(vanishes, _exp(w.times(_log(z.where(is_plain, z.like(1))))))


def _formula(name: str, formula: Callable[..., _Parts]) -> None:
    COMPLEX_FORMS[name] = lambda operands, *_: formula(*map(_Parts.of, operands)).joined()


_formula("mul", _Parts.times)
_formula("div", _divide)
_formula("exp", _exp)
_formula("log", _log)
_formula("sqrt", _sqrt)
_formula("sin", _sin)
_formula("cos", _cos)
_formula("tanh", _tanh)
_formula("pow", _power)


def _partwise(name: str) -> None:
    """The op treats both parts alike. Its other operands are conditions or indices."""

    def form(
        operands: Sequence[ir.Value], shape: Sequence[Size], kind: DType, given: Mapping[str, Any]
    ) -> ir.Value:
        if given.get("kind", "sum") not in ("sum", "replace"):
            raise CompileError(f"complex numbers cannot be combined by {given['kind']}")
        results = []
        for index in range(2):
            own = [complexes.parts(x)[index] if is_complex(x) else x for x in operands]
            fill = {"value": given["value"][index]} if "value" in given else {}
            known = splat_value(own[0]) if name in _VIEWS else None
            results.append(
                build(name, own, shape, dtypes.part_type(kind), **{**given, **fill})
                if known is None
                else full(shape, known, dtypes.part_type(kind))
            )
        return complexes.join(*results)

    COMPLEX_FORMS[name] = form


# A part that is known to be zero stays known through these.
_VIEWS = ("reshape", "transpose", "broadcast", "slice", "windows")
for _name in (
    *_VIEWS,
    *(
        "full",
        "neg",
        "add",
        "sub",
        "select",
        "pad",
        "concat",
        "gather",
        "scatter",
        "reduce",
        "scan",
    ),
    *("materialize", "finite", "shard", "stop_gradient"),
):
    _partwise(_name)


def _bilinear(name: str) -> None:
    def form(
        operands: Sequence[ir.Value], shape: Sequence[Size], kind: DType, given: Mapping[str, Any]
    ) -> ir.Value:
        if not all(map(is_complex, operands)):
            raise CompileError("either both factors must be complex, or neither")

        def multiply(a: Term, b: Term) -> Term:
            return Term(build(name, [a.value, b.value], shape, dtypes.part_type(kind), **given))

        left, right = map(_Parts.of, operands)
        return left.times(right, multiply).joined()

    COMPLEX_FORMS[name] = form


_bilinear("matmul")
_bilinear("conv")


def _cast(operands: Sequence[ir.Value], shape: Sequence[Size], kind: DType, _: object) -> ir.Value:
    (value,), part = operands, dtypes.part_type(kind)
    if not is_complex(value):
        return complexes.join(Term(value).cast(part).value, full(shape, 0, part))
    z = _Parts.of(value)
    if kind == dtypes.BOOL:
        return (~z.is_zero()).value
    if not dtypes.is_complex(kind):
        raise CompileError(
            f"a cast to {kind} would drop the imaginary part; take the real one first"
        )
    return _Parts(z.real.cast(part), z.imag.cast(part)).joined()


def _compare(
    operands: Sequence[ir.Value], _shape: object, _kind: object, given: Mapping[str, Any]
) -> ir.Value:
    if given["predicate"] not in ("eq", "ne"):
        raise CompileError("complex numbers have no order")
    z, w = map(_Parts.of, operands)
    is_equal = z.real.equals(w.real) & z.imag.equals(w.imag)
    return (is_equal if given["predicate"] == "eq" else ~is_equal).value


def _variable(
    operands: Sequence[ir.Value], shape: Sequence[Size], kind: DType, given: Mapping[str, Any]
) -> ir.Value:
    """The parts may be one value, so each gets a number of its own."""
    numbered = zip(complexes.parts(operands[0]), (given["number"], ~given["number"]), strict=True)
    part = dtypes.part_type(kind)
    return complexes.join(*(build("variable", [x], shape, part, number=n) for x, n in numbered))


def _gradient(
    operands: Sequence[ir.Value], shape: Sequence[Size], kind: DType, _: object
) -> ir.Value:
    by, *seeds = (complexes.parts(x) if is_complex(x) else (x,) for x in operands)
    flat = [part for seed in seeds for part in seed]
    found = [build("gradient", [part, *flat], shape, dtypes.part_type(kind)) for part in by]
    return complexes.join(*found) if dtypes.is_complex(kind) else found[0]


COMPLEX_FORMS.update(cast=_cast, compare=_compare, variable=_variable, gradient=_gradient)
