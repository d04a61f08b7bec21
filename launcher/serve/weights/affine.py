"""The arithmetic of packed weights, in NumPy."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.contract.checkpoint import Tensor

Array = NDArray[Any]

_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U32": "<u4", "I32": "<u4"}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class Affine(NamedTuple):
    """A matrix as integers, with a scale and a bias for each group in a row."""

    integers: Array
    scales: Array
    biases: Array

    def matrix(self) -> Array:
        groups = self.integers.reshape(*self.scales.shape, -1)
        weights: Array = groups * self.scales[..., None] + self.biases[..., None]
        return weights.reshape(self.integers.shape)


def read(folder: str, tensor: Tensor) -> Array:
    """Reads floats as float32, and integers as uint32."""
    stored = np.fromfile(os.path.join(folder, tensor.file), _TYPES[tensor.dtype], tensor.elements, offset=tensor.offset)
    return _decode(stored, tensor.dtype).reshape(tensor.shape)


def encode(array: Array, dtype: str) -> Array:
    if dtype != "BF16":
        return np.ascontiguousarray(array, _TYPES[dtype])
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")  # to the nearest, and ties to even


def _decode(stored: Array, dtype: str) -> Array:
    if dtype == "BF16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if dtype == "F16" else stored


def pack(integers: Array, bits: int) -> Array:
    in_bytes = integers if bits == 8 else integers[..., ::2] | integers[..., 1::2] << 4
    return np.ascontiguousarray(in_bytes, np.uint8).view("<u4")


def unpack(packed: Array, bits: int) -> Array:
    in_bytes = np.ascontiguousarray(packed).view(np.uint8)
    return in_bytes if bits == 8 else np.stack([in_bytes & 15, in_bytes >> 4], -1).reshape(*packed.shape[:-1], -1)


def quantise(matrix: Array, bits: int, group_size: int, dtype: str) -> Affine:
    """Rounds to the nearest step. `dtype` is the type that the scales will be stored in."""

    def stored(values: Array) -> Array:  # torch's kernels take bfloat16
        return _decode(encode(_decode(encode(values, "BF16"), "BF16"), dtype), dtype)

    groups = matrix.reshape(len(matrix), -1, group_size)
    if bits == 8:  # one scale for the whole row and no offset, which torch has a faster kernel for
        scales = np.broadcast_to(stored(np.maximum(abs(matrix).max(1, keepdims=True) / 127, 1e-7)), groups.shape[:2])
        biases = -128 * scales
    else:
        low, high = groups.min(2), groups.max(2)
        scales = stored(np.maximum((high - low) / 15.5, 1e-7))  # clipping the ends by a quarter step lowers the error
        biases = stored((high + low) / 2 - 7.5 * scales)
    integers = np.rint((groups - biases[..., None]) / scales[..., None]).clip(0, 2**bits - 1)
    return Affine(integers.astype(np.uint8).reshape(matrix.shape), scales, biases)


def from_awq(qweight: Array, qzeros: Array, scales: Array) -> Affine:
    def columns(packed: Array) -> Array:
        return unpack(packed, 4).reshape(len(packed), -1, 8)[..., _AWQ_ORDER].reshape(len(packed), -1).T

    return Affine(columns(qweight), scales.T, -scales.T * columns(qzeros))


def from_gptq(qweight: Array, qzeros: Array, scales: Array, *, second_version: bool) -> Affine:
    # The first version of the format stores each zero less one.
    zeros = unpack(qzeros if second_version else qzeros + np.uint32(0x11111111), 4)
    return Affine(unpack(qweight.T, 4), scales.T, -scales.T * zeros.T)
