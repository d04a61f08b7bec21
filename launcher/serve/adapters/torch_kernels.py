"""Multiplying by MLX's packed matrices, with torch's own kernels."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear, pad

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096  # bounds the temporaries of unpacking a large head
_TILE = 64  # the kernels take rows in multiples of this
# The GPUs' 4-bit kernels are made for a few tokens. From this many on, a matrix is unpacked for the step.
_INT4_UNPACKS_FROM = {"cuda": 256, "mps": 64}
_LARGEST = 8000  # what a token's largest input is rounded to
_ROUNDING = 0.05


class Packed(NamedTuple):
    """A matrix, or a stack of them, as MLX stores it. The integers are viewed as bytes."""

    data: Any
    scales: Any
    biases: Any
    bits: int

    def rows(self, index: Any) -> "Packed":
        return Packed(self.data[index], self.scales[index], self.biases[index], self.bits)

    def pieces(self) -> list["Packed"]:
        return [self.rows(slice(start, start + _ROWS_AT_ONCE)) for start in range(0, len(self.data), _ROWS_AT_ONCE)]

    def integers(self) -> Any:
        return self.data if self.bits == 8 else torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2)

    def matrix(self) -> Any:
        groups = self.integers().unflatten(-1, (self.scales.shape[-1], -1)).float()
        return torch.addcmul(self.biases.float()[..., None], groups, self.scales.float()[..., None]).flatten(-2)

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes + self.scales.nbytes + self.biases.nbytes)


class _Kernel(NamedTuple):
    multiply: Callable[[Any], Any]  # takes (tokens, columns)
    nbytes: int


def _int4_kernel(weight: Packed) -> _Kernel:
    """An 8-bit matrix is two 4-bit ones side by side, of its low and its high bits, which both get the input."""
    count, device = len(weight.data), weight.data.device
    scales, zeros = weight.scales.float(), weight.biases.float()
    if weight.bits == 8:
        scales, zeros = torch.cat([scales, 16 * scales], 1), torch.cat([zeros + 128 * scales, -128 * scales], 1)
    # The kernel computes (integer - 8) * scale + zero. It takes float16 too, in which some models overflow.
    factors = pad(torch.stack([scales.T, (zeros + 8 * scales).T], -1), (0, 0, 0, -count % _TILE))
    factors = factors.bfloat16().contiguous()
    data = torch.cat([_lay_out_int4(_nibbles(piece)) for piece in weight.pieces()])
    kernel = torch._weight_int4pack_mm_for_cpu if device.type == "cpu" else torch._weight_int4pack_mm
    columns, doubled = 2 * weight.data.shape[1], weight.bits == 8
    group_size, many = columns // scales.shape[1], _INT4_UNPACKS_FROM.get(device.type)
    order = _int4_order(columns, device) if many else None

    def multiply(inputs: Any) -> Any:
        inputs = inputs.bfloat16()
        inputs = torch.cat([inputs, inputs], 1) if doubled else inputs.contiguous()
        if many and inputs.shape[0] >= many:
            outputs = torch.cat([linear(inputs, piece) for piece in _unpack_int4(data, factors, order)], 1)
        else:
            outputs = kernel(inputs, data, group_size, factors)
        return outputs[:, :count] if count % _TILE else outputs

    return _Kernel(multiply, data.nbytes + factors.nbytes)


def _nibbles(weight: Packed) -> Any:
    return weight.integers() if weight.bits == 4 else _halves(weight.data)


def _halves(data: Any) -> Any:
    return torch.cat([data & 15, data >> 4], 1)


def _lay_out_int4(integers: Any) -> Any:
    """Returns the kernel's own layout, in which each tile of rows is one stretch of bytes."""
    integers = pad(integers, (0, 0, 0, -len(integers) % _TILE))
    tiles = next(tiles for tiles in (8, 4, 2) if integers.shape[1] % (16 * tiles) == 0)
    if integers.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(integers.int(), tiles)
    return torch._convert_weight_to_int4pack((integers[:, ::2] << 4 | integers[:, 1::2]).contiguous(), tiles)


@functools.cache
def _int4_order(columns: int, device: Any) -> Any:
    """Finds where the layout puts each integer of a tile, by laying out their numbers four bits at a time."""
    numbers = torch.arange(_TILE * columns)
    found = torch.zeros_like(numbers)
    for shift in range(0, len(numbers).bit_length(), 4):
        digits = (numbers >> shift & 15).to(torch.uint8).view(_TILE, columns)
        found += _halves(_lay_out_int4(digits.to(device)).cpu().view(torch.uint8).view(1, -1))[0].long() << shift
    ascending, order = found.sort()
    if not ascending.equal(numbers):
        raise RuntimeError("its layout does more than reorder the integers")
    return order.int().to(device)


def _unpack_int4(data: Any, factors: Any, order: Any) -> Iterator[Any]:
    """Yields the matrix in pieces of rows."""
    tiles = data.view(torch.uint8).view(-1, len(order) // 2)
    for piece, own in zip(tiles.split(_ROWS_AT_ONCE // _TILE), factors.split(_ROWS_AT_ONCE, 1), strict=True):
        scales, zeros = own.transpose(0, 1).chunk(2, -1)
        groups = _halves(piece).index_select(1, order).view(*scales.shape[:2], -1).bfloat16()
        yield torch.addcmul(zeros, groups.sub_(8), scales).flatten(1)


def _int8_kernel(weight: Packed) -> _Kernel:
    data, scales = (weight.data ^ 128).view(torch.int8), weight.scales[:, 0].bfloat16().contiguous()
    fast_bfloat16 = not data.is_cpu or torch.cpu.get_capabilities().get("avx512_bf16")
    wide, many = (torch.bfloat16, 20) if fast_bfloat16 else (torch.float32, 32)

    def multiply(inputs: Any) -> Any:
        if inputs.shape[0] < many:
            return torch._weight_int8pack_mm(inputs.bfloat16().contiguous(), data, scales)
        # That kernel's time grows with the tokens, so for a prompt it is faster to unpack.
        inputs = inputs.to(wide)
        return torch.cat([linear(inputs, piece.to(wide)) for piece in data.split(_ROWS_AT_ONCE)], 1).mul_(scales)

    return _Kernel(multiply, data.nbytes + scales.nbytes)


def _integer_kernel(weight: Packed) -> _Kernel:
    """For x86 CPUs, which multiply bytes. Each token is rounded to 14 bits, and its low and high 7 are two rows.

    With all 8 bits of a byte, the sum of two products would overflow on CPUs that lack VNNI.
    """
    data, scales = (weight.data ^ 128).view(torch.int8), weight.scales[:, 0].float().contiguous()
    packed = torch.ops.onednn.qlinear_prepack(data, [16, data.shape[1]])
    # The bytes are unsigned, with 64 for zero. The kernel's own zero point would be subtracted anew at every call.
    offsets, zeros = -64 / _LARGEST * scales * data.sum(1), torch.zeros(len(data), dtype=torch.long)
    middle, shifts = torch.tensor(64 * 129 + 0.5), torch.tensor([[[0]], [[7]]], dtype=torch.int32)
    kernel = torch.ops.onednn.qlinear_pointwise.default

    def multiply(inputs: Any) -> Any:
        inputs = inputs.float()
        largest = inputs.abs().amax(1, keepdim=True)
        halves = (torch.addcdiv(middle, inputs, largest, value=_LARGEST).int() >> shifts).byte().bitwise_and_(127)
        both = kernel(halves, 1 / _LARGEST, 0, packed, scales, zeros, offsets, 1.0, 0, torch.float32, "none", [], "")
        return both[0].add_(both[1], alpha=128).mul_(largest)

    return _Kernel(multiply, data.nbytes + scales.nbytes + offsets.nbytes + zeros.nbytes)


def _multiplies_bytes() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"))


def _unpacking_kernel(weight: Packed) -> _Kernel:
    def multiply(inputs: Any) -> Any:
        return torch.cat([linear(inputs, piece.matrix().to(inputs.dtype)) for piece in weight.pieces()], 1)

    return _Kernel(multiply, weight.nbytes)


def choose_kernel(weight: Packed) -> _Kernel:
    """Checks the kernel against the unpacked matrix, because what a kernel accepts depends on the device's age."""
    by_row = weight.bits == 8 and bool(
        ((weight.scales == weight.scales[:, :1]) & (weight.biases == -128 * weight.scales)).all()
    )
    try:
        if not by_row or weight.data.is_cuda:  # there the 8-bit kernel uses no tensor cores
            kernel = _int4_kernel(weight)
        else:
            kernel = _integer_kernel(weight) if weight.data.is_cpu and _multiplies_bytes() else _int8_kernel(weight)
        tail = weight.rows(slice(-_TILE, None)).matrix()
        trial = torch.nn.functional.normalize(tail[-2:] + tail.mean(0))
        found, expected = kernel.multiply(trial)[:, -_TILE:].float(), linear(trial, tail)
        if not (found - expected).norm() <= _ROUNDING * expected.norm():
            raise RuntimeError("its result is wrong")
    except RuntimeError as error:
        _warn_once(str(error).strip().partition("\n")[0])
        return _unpacking_kernel(weight)
    return kernel


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("warning: this stage unpacks weights at every step, which is slow, as torch's kernel fails: %s", reason)
