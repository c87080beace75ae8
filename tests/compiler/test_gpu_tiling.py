import itertools

import pytest

from oarlock_compiler.targets.gpu.tiling import GemmShape, Tile, choose_variants, choose_width
from oarlock_dialects import sizes
from oarlock_dialects.ranges import Dimension, Ranges

LARGE, SMALL = Tile(128, 256, 64), Tile(64, 64, 64)


def choice(*shape):
    (variant,) = choose_variants(GemmShape(*shape), [LARGE, SMALL], 132, Ranges())
    assert variant.is_chosen == 1
    return variant.tile, variant.splits


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 4096, 4096, 4096), (LARGE, 1)),
        ((1, 2048, 1024, 1024), (LARGE, 1)),
        ((1, 1, 4096, 4096), (None, 1)),
        ((1, 2, 128256, 4096), (None, 1)),
        # Large tiles would be many, but half empty.
        ((1, 16, 128256, 4096), (SMALL, 1)),
        ((1, 128, 768, 768), (SMALL, 1)),
        ((1, 128, 768, 3072), (SMALL, 5)),
        ((1, 8, 64, 1 << 20), (SMALL, 16)),
        ((96, 128, 256, 64), (LARGE, 1)),
        ((1, 64, 64, 0), (SMALL, 1)),
    ],
)
def test_choices(shape, expected):
    assert choice(*shape) == expected


def test_a_dynamic_shape_gets_the_one_variant_that_a_static_one_would():
    names = ("batches", "rows", "columns", "depth")
    ranges = Ranges(Dimension(name, 0, 1 << 16, 8) for name in names)
    variants = choose_variants(GemmShape(*map(sizes.dimension, names)), [LARGE, SMALL], 132, ranges)
    for shape in itertools.product(
        (1, 40), (0, 2, 3, 64, 65, 9000), (1, 257, 5000), (0, 511, 1024, 9999)
    ):
        values = dict(zip(names, shape, strict=True))
        (chosen,) = (v for v in variants if sizes.evaluate(v.is_chosen, values))
        assert sizes.evaluate(chosen.is_chosen, values) == 1
        assert (chosen.tile, sizes.evaluate(chosen.splits, values)) == choice(*shape)


def test_a_variant_that_the_range_rules_out_is_not_built():
    ranges = Ranges([Dimension("rows", 3, 64, 8)])
    shape = GemmShape(1, sizes.dimension("rows"), 4096, 4096)
    assert [v.tile for v in choose_variants(shape, [LARGE, SMALL], 132, ranges)] == [SMALL]


@pytest.mark.parametrize(
    ("columns", "width"), [(768, 256), (384, 128), (576, 128), (50257, 256), (10, 64)]
)
def test_widths_waste_little(columns, width):
    assert choose_width(columns, (256, 128, 64), Ranges()) == width
