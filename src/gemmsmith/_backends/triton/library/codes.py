"""What the main loop does in place of `fetch` and `tl.dot` where an operand holds codes.

An operand is then what `fetch` takes, followed by its scales and its zero points, if it has any.
"""

import triton
import triton.language as tl

from gemmsmith._backends.triton.library.functions import real
from gemmsmith._backends.triton.library.hardware import from_e4m3, from_e5m2
from gemmsmith._backends.triton.library.tiles import fetch


@triton.jit
def fetch_codes(operand, depth, k, SUMMED: tl.constexpr, LINES: tl.constexpr, BLOCK_K: tl.constexpr, HOW: tl.constexpr):
    """One step's block as the tensor cores take it, and the factor that its product still needs.

    HOW is the way to the operand and the name of its elements. Scaled "fp8" adds how many terms share a scale. A weight
    adds the dtype that it is decoded to, and then what `apply_scales` takes.
    """
    factor = tl.full((1, 1), 1.0, tl.float32)
    if HOW[1] == "fp8" and HOW[0] == "pointers":  # Triton has no cast to fp8 from the integer zero of `fetch`
        block = fetch_each(operand[0], depth + tl.arange(0, BLOCK_K), k, 1, SUMMED)
    elif HOW[1] == "int4" or HOW[1] == "e2m1":
        words = fetch(operand[0], depth // 32 * 4, tl.cdiv(k, 32) * 4, SUMMED, LINES, BLOCK_K // 8, HOW[0])
        block = unweave(words, HOW[1], HOW[2])
    else:
        block = fetch(operand[0], depth, k, SUMMED, LINES, BLOCK_K, HOW[0])
        if HOW[1] != "fp8" and HOW[1] != "plain":
            block = code_value(block, HOW[1]).to(HOW[2])
    if len(operand) > 1:
        if HOW[1] == "fp8":
            factor = fetch_each(operand[1], depth + tl.arange(0, 1), k, HOW[2], SUMMED)
        else:
            block = apply_scales(block, operand, depth, k, HOW[1], HOW[3], HOW[4], HOW[5], HOW[6], HOW[7], HOW[8])
    elif HOW[1] == "int4":
        block -= (nibble_bias(HOW[2]) + 8).to(HOW[2])
    return block, factor


@triton.jit
def add_product(left, right, acc, input_precision: tl.constexpr, out_dtype: tl.constexpr):
    """The tensor cores sum fp8 with few bits. A "promoted" step starts from zero, and is added in full fp32."""
    if input_precision == "promoted":
        # Triton would fold a plain addition back into the product.
        return tl.fma(tl.dot(left[0], right[0]), tl.broadcast_to(left[1] * right[1], acc.shape), acc)
    else:
        return tl.dot(left[0], right[0], acc, out_dtype=out_dtype)


@triton.jit
def fetch_each(source, terms, k, DEEP: tl.constexpr, SUMMED: tl.constexpr):
    """Each line's element for each of `terms`, where DEEP terms share one. Zeros past the edges."""
    lines, exist, stride = source
    terms = tl.expand_dims(terms, 1 - SUMMED)
    pointers = tl.expand_dims(lines, SUMMED) + (terms if DEEP == 1 else terms // DEEP) * stride
    return tl.load(pointers, tl.expand_dims(exist, SUMMED) & (terms < k), 0.0)


@triton.jit
def code_value(code, NAME: tl.constexpr):
    """What Triton has no type for travels as bytes."""
    if NAME == "e4m3":
        return from_e4m3(code)
    elif NAME == "e5m2":
        return from_e5m2(code)
    elif NAME == "e8m0":  # an fp32 exponent, but that the least is subnormal there, and the largest is NaN
        wide = code.to(tl.int32)
        return ((wide << 23) | tl.where((wide == 0) | (wide == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        return code


@triton.jit
def unweave(words, ELEMENT: tl.constexpr, DTYPE: tl.constexpr):
    """In each run of four words, nibbles j and j + 4 of word q are terms 8j + 2q and the next: a pair goes at once."""
    runs = tl.reshape(words, (words.shape[0], words.shape[1] // 4, 1, 4))
    pairs = (runs >> tl.reshape(4 * tl.arange(0, 4), (1, 1, 4, 1))) & 0x000F000F
    FRACTION: tl.constexpr = 7 if tl.bfloat16 == DTYPE else 10
    BIAS: tl.constexpr = 127 if tl.bfloat16 == DTYPE else 15
    if ELEMENT == "int4":  # as the fraction of the power of two whose last bit is worth one
        pairs |= ((BIAS + FRACTION) << FRACTION) * 0x10001
    else:  # the sign goes to the top, and the rest to where exponent and fraction meet, subnormals included
        pairs = ((pairs << 12) | (pairs << (FRACTION - 1))) & (((7 << (FRACTION - 1)) + 0x8000) * 0x10001 - 2**32)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    values = tl.reshape(halves, (words.shape[0], words.shape[1] * 8))
    return values if ELEMENT == "int4" else values * real(2.0 ** (BIAS - 1)).to(DTYPE)


@triton.jit
def nibble_bias(DTYPE: tl.constexpr):
    """What `unweave` leaves added to an int4 code."""
    return real(128.0 if tl.bfloat16 == DTYPE else 1024.0)


@triton.jit
def apply_scales(
    codes,
    operand,
    depth,
    k,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    ZERO: tl.constexpr,
    DEEP: tl.constexpr,
    GRAIN: tl.constexpr,
    MATH: tl.constexpr,
    CLIPPED: tl.constexpr,
):
    """The values of `codes`. DEEP terms share a scale, which is loaded for each GRAIN. Differences are exact."""
    terms = depth + tl.arange(0, codes.shape[1] // GRAIN) * GRAIN
    values = tl.reshape(codes, (codes.shape[0], codes.shape[1] // GRAIN, GRAIN)).to(MATH)
    scales = code_value(fetch_each(operand[1], terms, k, DEEP, 1), SCALE).to(MATH)[:, :, None]
    if ZERO != "none":
        zeros = fetch_each(operand[2], terms, k, DEEP, 1).to(tl.float32)[:, :, None]
    if ELEMENT == "int4":
        values -= (nibble_bias(codes.dtype) + (zeros if ZERO == "int" else 8)).to(MATH)
    elif ZERO == "int":
        values -= zeros.to(MATH)
    values = tl.reshape(values * scales + zeros if ZERO == "float" else values * scales, codes.shape).to(codes.dtype)
    if CLIPPED:  # K ends inside a grain, and a term past it might not be finite
        values = tl.where(depth + tl.arange(0, codes.shape[1])[None, :] < k, values, real(0.0).to(codes.dtype))
    return values
