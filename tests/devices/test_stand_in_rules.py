"""The stand-in catches each mistake that the other tests rely on it to catch."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint32, c_uint64, c_void_p

import gpu_built
import numpy as np
import pytest


class Session:
    """A current context with one of everything."""

    def __init__(self, driver):
        self.driver = driver
        driver.call("cuCtxPushCurrent_v2", driver.retain(0))
        self.memory = driver.create("cuMemAlloc_v2", 64)
        self.pinned = driver.create("cuMemHostAlloc", 64, 0)
        self.stream = driver.create("cuStreamCreate", 1)
        self.event = driver.create("cuEventCreate", 0)
        image = gpu_built.affine().code
        self._image = ctypes.create_string_buffer(image)
        module = ctypes.addressof(self._image) + len(image) - len(gpu_built.module())
        self.module = driver.create("cuModuleLoadData", module)
        self._values = (c_uint64 * 32)(self.memory, self.memory)
        self.parameters = (c_void_p * 7)(
            *(ctypes.addressof(self._values) + 8 * i for i in range(7))
        )

    def refuses(self, rule, function, *arguments):
        assert self.driver.status(function, *arguments) != 0
        assert rule in self.driver.report("violations")

    def launch(self, kernel="describe", grid=1, threads=32, shared=0):
        function = self.driver.create("cuModuleGetFunction", self.module, kernel.encode())
        geometry = (grid, 1, 1, threads, 1, 1, shared)
        return "cuLaunchKernel", function, *geometry, self.stream, self.parameters, None

    def close(self):
        for function, handle in [
            ("cuMemFree_v2", self.memory),
            ("cuMemFreeHost", self.pinned),
            ("cuStreamDestroy_v2", self.stream),
            ("cuEventDestroy_v2", self.event),
            ("cuModuleUnload", self.module),
        ]:
            self.driver.call(function, handle)
        self.driver.create("cuCtxPopCurrent_v2")
        self.driver.release(0)


def test_initialization_and_contexts(driver):
    place = byref(c_uint64())
    assert driver.status("cuDeviceGetCount", place) == 3
    assert "cuInit has not been called" in driver.report("violations")
    s = Session(driver)
    with ThreadPoolExecutor() as pool:
        pool.submit(s.refuses, "no context is current", "cuMemAlloc_v2", place, 8).result()
    with driver.context(1):
        s.refuses("belongs to another context", "cuStreamSynchronize", s.stream)
    s.refuses("of another kind", "cuStreamSynchronize", s.event)
    s.refuses("not retained", "cuDevicePrimaryCtxRelease_v2", 1)
    assert {"context", "memory", "pinned", "stream", "event", "module"} <= set(driver.live())
    s.close()


def test_launch_limits_and_parameters(driver):
    s = Session(driver)
    s.refuses("grid is empty", *s.launch(grid=0))
    s.refuses("grid is empty or too large", *s.launch(grid=1 << 31))
    s.refuses("block is empty or too large", *s.launch(threads=1025))
    large = s.launch(shared=49153)
    s.refuses("has not opted in", *large)
    s.refuses("has less shared memory", "cuFuncSetAttribute", large[1], 8, 228 << 10)
    driver.call("cuFuncSetAttribute", large[1], 8, 49153)
    driver.call(*large)
    s.refuses("does not come from cuTensorMapEncodeTiled", *s.launch("load_box"))
    s.close()


def test_tensor_maps(driver):
    s = Session(driver)
    room = ctypes.create_string_buffer(256)
    aligned = -(-ctypes.addressof(room) // 64) * 64

    def encode(place=aligned, base=s.memory, extent=4, stride=16, box=4, swizzle=0, fill=0):
        extents, strides = (c_uint64 * 4)(extent, 1, 1, 1), (c_uint64 * 3)(stride, 16, 16)
        sides, steps = (c_uint32 * 4)(box, 1, 1, 1), (c_uint32 * 4)(1, 1, 1, 1)
        layout = (extents, strides, sides, steps, 0, swizzle, 0, fill)
        return "cuTensorMapEncodeTiled", place, 2, 4, base, *layout

    driver.call(*encode())
    for rule, change in [
        ("map is not aligned", {"place": aligned + 16}),
        ("address is not aligned", {"base": s.memory + 8}),
        ("not on the GPU", {"base": s.pinned}),
        ("an extent", {"extent": 0}),
        ("an extent", {"extent": (1 << 32) + 1}),
        ("a stride", {"stride": 24}),
        ("a stride", {"stride": 1 << 40}),
        ("a side of the box", {"box": 260}),
        ("not a multiple of 16 bytes", {"box": 6}),
        ("longer than the swizzle", {"box": 12, "swizzle": 1}),
        ("only floats", {"fill": 1}),
    ]:
        s.refuses(rule, *encode(**change))
    driver.set(major=8)
    s.refuses("need sm_90", *encode())
    s.close()


def test_pointers_of_the_wrong_side(driver):
    s = Session(driver)
    ordinary = ctypes.create_string_buffer(8)
    s.refuses("not in one allocation", "cuMemcpyHtoDAsync_v2", s.pinned, s.pinned, 8, s.stream)
    s.refuses("not in one allocation", "cuMemcpyHtoDAsync_v2", s.memory + 60, s.pinned, 8, s.stream)
    s.refuses("not pinned", "cuMemcpyDtoHAsync_v2", ordinary, s.memory, 8, s.stream)
    s.refuses("not that of a live allocation", "cuMemFree_v2", s.memory + 16)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(s.memory, 8)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV
    s.close()


def test_work_is_as_late_as_it_may_be(driver):
    s = Session(driver)
    pinned = np.ctypeslib.as_array((ctypes.c_uint8 * 64).from_address(s.pinned))
    pinned[0] = 1
    driver.call("cuMemcpyHtoDAsync_v2", s.memory, s.pinned, 1, s.stream)
    driver.call("cuMemcpyDtoHAsync_v2", s.pinned + 1, s.memory, 2, s.stream)
    driver.call("cuEventRecord", s.event, s.stream)
    driver.call("cuMemcpyDtoHAsync_v2", s.pinned + 3, s.memory, 1, s.stream)
    pinned[0] = 2
    driver.call("cuStreamSynchronize", 1)
    assert pinned[1:4].tolist() == [0, 0, 0]
    s.refuses("has not happened", "cuEventElapsedTime_v2", byref(c_uint32()), s.event, s.event)
    driver.call("cuEventSynchronize", s.event)
    assert pinned[1:4].tolist() == [2, 255, 0]
    s.close()


def test_a_fault_is_late_and_sticky(driver):
    s = Session(driver)
    s.parameters[1] = s.parameters[5]
    driver.call(*s.launch())
    s.refuses("describe faulted", "cuStreamSynchronize", s.stream)
    assert driver.status("cuMemAlloc_v2", byref(c_uint64()), 8) == 700
    s.close()


@pytest.mark.parametrize("on_this_thread", [True, False])
def test_what_ruins_a_capture(driver, on_this_thread):
    s = Session(driver)

    def allocate():
        with driver.context():
            s.refuses("unsafe during a capture", "cuMemAlloc_v2", byref(c_uint64()), 8)

    driver.call("cuStreamBeginCapture_v2", s.stream, 0)
    with ThreadPoolExecutor() as pool:
        allocate() if on_this_thread else pool.submit(allocate).result()
    assert driver.status("cuStreamEndCapture", s.stream, byref(c_uint64())) == 901
    driver.call("cuStreamBeginCapture_v2", s.stream, 2)
    s.refuses("is being captured", "cuStreamSynchronize", s.stream)
    assert driver.status("cuStreamEndCapture", s.stream, byref(c_uint64())) == 901
    s.close()


def test_graphs(driver):
    s = Session(driver)
    # The nodes have no dependencies, so the first, whose grid is 1, may run last.
    graph, other = (driver.create("cuGraphCreate", 0) for _ in range(2))
    for grid in (1, 2):
        described = (c_uint64 * 9)(s.launch()[1], 0, 0, 0, 0, ctypes.addressof(s.parameters))
        ctypes.memmove(byref(described, 8), (c_uint32 * 6)(grid, 1, 1, 32, 1, 1), 24)
        node = driver.create("cuGraphAddKernelNode_v2", graph, None, 0, described)
    place, dependency = byref(c_uint64()), byref(c_uint64(node))
    s.refuses("not a node of", "cuGraphAddKernelNode_v2", place, other, dependency, 1, described)
    executable = driver.create("cuGraphInstantiateWithFlags", graph, 0)
    driver.call("cuGraphLaunch", executable, s.stream)
    driver.call("cuMemcpyDtoHAsync_v2", s.pinned, s.memory, 8, s.stream)
    driver.call("cuStreamSynchronize", s.stream)
    assert c_uint64.from_address(s.pinned).value == 1
    for handle in (graph, other):
        driver.call("cuGraphDestroy", handle)
    s.refuses("not live", "cuGraphExecKernelNodeSetParams_v2", executable, node, described)
    driver.call("cuGraphExecDestroy", executable)
    s.close()
