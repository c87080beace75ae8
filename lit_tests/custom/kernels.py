"""The declarations of the tests in this folder. No library is loaded before code is generated."""

import oarlock

KERNELS = [
    oarlock.Kernel(
        "oar.matmul",
        library="libproducts.so",
        function="int product(const float *a, const float *b, float *c, int rows, float alpha)",
        arguments=lambda a, b, c: [a, b, c, a.shape[0], 0.5],
        when=lambda a, b, c: b.shape[1] > 2,
        sharding="mk,kn->mn",
    ),
    oarlock.Kernel(
        oarlock.Pattern(lambda x, y: oarlock.exp(x) * y),
        cuda="__global__ void weigh(const float *, const float *, float *) {}",
        function="void weigh(const float *, const float *, float *)",
        arguments=lambda x, y, z: [x, y, z],
        blocks=lambda x, y, z: x.shape,
        threads=32,
    ),
]
