"""What a card may have an instruction for, in a form that any card runs. `ptx` and `ptx_fp8` replace these by name."""

import triton
import triton.language as tl


@triton.jit
def quick_exp2(x):
    return tl.exp2(x)


@triton.jit
def quick_log2(x):
    return tl.log2(x)


@triton.jit
def quick_inverse(x):
    return 1.0 / x


@triton.jit
def quick_tanh(x):
    return 1.0 - 2.0 * quick_inverse(1.0 + quick_exp2(x * 2.88539008))


@triton.jit
def rounded_divide(x, y):
    return tl.div_rn(x, y)


@triton.jit
def rounded_sqrt(x):
    return tl.sqrt_rn(x)


@triton.jit
def awaited(acc):
    return acc


@triton.jit
def stop_if(wrong):
    tl.device_assert(wrong == 0, "an id lies outside its table")


@triton.jit
def mask_and_set(x, MASK: tl.constexpr, BITS: tl.constexpr):
    return (x & MASK) | BITS


@triton.jit
def to_fp8(x, FRACTION: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """The nearest code, ties to even, for a format with so many bits of fraction."""
    dropped: tl.constexpr = 23 - FRACTION
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped) - ((127 - BIAS) << FRACTION)
    # The last bit of this sum is worth one subnormal step, so the addition does the rounding.
    subnormal = (size + 2.0 ** (dropped + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x != x, 0x7F, tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def to_e4m3(x):
    return to_fp8(x, 3, 7, 448.0)


@triton.jit
def to_e5m2(x):
    """Overflows to infinity, as in PyTorch. The cards' own instruction can only saturate."""
    return to_fp8(x, 2, 15, 65536.0)


@triton.jit
def from_e4m3(code):
    wide = code.to(tl.int32)
    half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def from_e5m2(code):
    return (code.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
