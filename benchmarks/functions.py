"""What an eager op and a call of a jitted function cost, on tensors too small to matter."""

import itertools
import time
import timeit

import oarlock as ok


def main() -> None:
    x, bounds = ok.randn(8, 8), itertools.count()
    slope, scaled = ok.grad(lambda x: (ok.sin(x) * x).sum()), ok.jit(lambda x, rate: x * rate)
    cases = {
        "x + x": lambda: x + x,
        "x * 2.5": lambda: x * 2.5,
        "softmax(x)": lambda: ok.softmax(x),
        "the gradient of (sin(x) * x).sum()": lambda: slope(x),
        "clip(x, 0, a new bound)": lambda: ok.clip(x, 0, next(bounds)),
        "a jitted x * rate": lambda: scaled(x, 2.5),
    }
    for name, case in cases.items():
        seconds = min(timeit.repeat(case, timer=time.process_time, number=200, repeat=5)) / 200
        print(f"{seconds * 1e6:6.0f} us  {name}")


if __name__ == "__main__":
    main()
