"""Passes NumPy's and PyTorch's arrays through dlkern, by the library that main.rs builds.

Usage: check.py LIBRARY [cuda]
"""

import ctypes
import gc
import sys
import unittest
import weakref
from ctypes import c_bool, c_char_p, c_int, c_void_p, py_object
from typing import Any

import numpy as np
import torch

CUDA = sys.argv[2:] == ["cuda"]
# A capsule keeps the address of its name, so these must live for ever.
NAMES = {True: b"dltensor", False: b"dltensor_versioned"}
USED = {legacy: b"used_" + name for legacy, name in NAMES.items()}


def python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


new_capsule = python_api("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
pointer_of = python_api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
rename = python_api("PyCapsule_SetName", c_int, py_object, c_char_p)
apply = ctypes.CDLL(sys.argv[1]).apply
apply.restype = c_void_p
apply.argtypes = [c_char_p, c_void_p, c_bool, c_char_p, c_void_p, c_char_p]


class Applied:
    """The result of a dlkern op on `array`, which runs when a library asks for it."""

    def __init__(self, op: str, array: Any, legacy: bool = False) -> None:
        self.op, self.array, self.legacy = op, array, legacy

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream: int | None = None, **_: Any) -> Any:
        kind, index = self.__dlpack_device__()
        device = f"cuda:{index}" if kind == 2 else "cpu"
        # dlkern works on the consumer's stream, so the producer is told that one.
        version = None if self.legacy else (1, 0)
        capsule = self.array.__dlpack__(stream=stream, max_version=version)
        array = pointer_of(capsule, NAMES[self.legacy])
        rename(capsule, USED[self.legacy])
        message = ctypes.create_string_buffer(512)
        result = apply(
            self.op.encode(), array, self.legacy, device.encode(), stream, message
        )
        if not result:
            raise BufferError(message.value.decode(errors="replace"))
        return new_capsule(result, NAMES[self.legacy], None)


def views(cube: Any) -> list[Any]:
    """Parts of a [3, 4, 5] array, in each kind of layout."""
    turned = cube.swapaxes(0, 2)
    return [cube, turned, cube[1:, ::2, 1:4], cube[:, :0], cube[2, 3, 4, ...]]


class OnTheCpu(unittest.TestCase):
    def test_numpy_gets_its_own_memory_back(self) -> None:
        for dtype in ["float32", "float16", "int32", "int64", "uint8", "bool"]:
            cube = (np.arange(60) % 59).reshape(3, 4, 5).astype(dtype)
            for array in views(cube):
                for op, legacy in [("same", False), ("same", True), ("copy", False)]:
                    back = np.from_dlpack(Applied(op, array, legacy))
                    np.testing.assert_array_equal(back, array, strict=True)
                    shared = op == "same" and array.size > 0
                    self.assertEqual(np.shares_memory(back, array), shared)

    def test_a_result_passes_from_either_library_to_the_other(self) -> None:
        array = np.linspace(-5, 5, 600, dtype=np.float32).reshape(20, 30).T
        tensor = torch.from_numpy(array)
        want = tensor.softmax(-1)
        torch.testing.assert_close(torch.from_dlpack(Applied("softmax", array)), want)
        got = np.from_dlpack(Applied("softmax", tensor))
        np.testing.assert_allclose(got, want.numpy(), rtol=1e-6)
        self.assertTrue(got.flags.writeable)

    def test_memory_lives_as_long_as_its_last_user(self) -> None:
        for consumer in [np.from_dlpack, torch.from_dlpack]:
            for legacy in [False, True]:
                array = np.arange(100_000, dtype=np.float32)
                alive, back = (
                    weakref.ref(array),
                    consumer(Applied("same", array, legacy)),
                )
                del array
                gc.collect()
                self.assertIsNotNone(alive())
                self.assertEqual(float(back[-1]), 99_999)
                del back
                self.assertIsNone(alive())

    def test_a_read_only_array_stays_so(self) -> None:
        array = np.broadcast_to(np.arange(3, dtype=np.float32), (2, 3))
        back = np.from_dlpack(Applied("same", array))
        self.assertEqual((back.strides, back.flags.writeable), ((0, 4), False))
        with self.assertRaisesRegex(BufferError, "read-only"):
            np.from_dlpack(Applied("neg_", array))

    def test_a_refused_array_is_released(self) -> None:
        row = np.arange(4, dtype=np.float32)
        for array, cause in [(row.astype(float), "f64"), (row[::-1], "backwards")]:
            users = sys.getrefcount(array)
            with self.assertRaisesRegex(BufferError, cause):
                np.from_dlpack(Applied("same", array))
            self.assertEqual(sys.getrefcount(array), users)


class WithPyTorch(unittest.TestCase):
    device = "cuda" if CUDA else "cpu"

    def test_it_gets_its_own_memory_back(self) -> None:
        floats = [torch.float32, torch.float16, torch.bfloat16]
        for dtype in [*floats, torch.int32, torch.int64, torch.uint8, torch.bool]:
            cube = torch.arange(60, device=self.device).reshape(3, 4, 5).to(dtype)
            for tensor in views(cube):
                for op, legacy in [("same", False), ("same", True), ("copy", False)]:
                    back = torch.from_dlpack(Applied(op, tensor, legacy))
                    torch.testing.assert_close(back, tensor, rtol=0, atol=0)
                    if tensor.numel():
                        shared = back.data_ptr() == tensor.data_ptr()
                        self.assertEqual(shared, op == "same")

    def test_an_op_in_place_writes_only_the_views_elements(self) -> None:
        tensor = torch.arange(60.0, device=self.device).reshape(6, 10)
        want = tensor.clone()
        want[1:, ::3].neg_()
        torch.from_dlpack(Applied("neg_", tensor[1:, ::3]))
        torch.testing.assert_close(tensor, want, rtol=0, atol=0)

    @unittest.skipUnless(CUDA, "it needs a GPU, and the argument `cuda`")
    def test_streams_keep_their_order(self) -> None:
        for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
            with torch.cuda.stream(stream):
                # Slow enough that an op on the wrong stream would run too early.
                scores = torch.randn(4096, 4096, device="cuda")
                for _ in range(8):
                    scores = scores @ scores.T / 4096
                got = torch.from_dlpack(Applied("softmax", scores)).clone()
                torch.testing.assert_close(got, scores.softmax(-1))


if __name__ == "__main__":
    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}", file=sys.stderr)
    unittest.main(argv=sys.argv[:1], verbosity=2)
