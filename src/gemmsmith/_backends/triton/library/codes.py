"""What the main loop does in place of `fetch` and `tl.dot` where an operand holds codes.

An operand is then what `fetch` takes, followed by its scales and its zero points, if it has any.
"""

import triton
import triton.language as tl

from gemmsmith._backends.triton.library.functions import real
from gemmsmith._backends.triton.library.hardware import awaited, from_e4m3, from_e5m2, mask_and_set
from gemmsmith._backends.triton.library.tiles import evens_and_odds, fetch


@triton.jit
def fetch_codes(operand, depth, k, SUMMED: tl.constexpr, LINES: tl.constexpr, BLOCK_K: tl.constexpr, HOW: tl.constexpr):
    """One step's block as the tensor cores take it, and the factor that its product still needs.

    HOW starts with the way to the operand and the name of its elements. "fp8" adds how many terms share a scale, if it
    has any. The others add what `regroup` takes, and a weight then its decoded dtype and what `apply_scales` takes.
    """
    factor = tl.full((1, 1), 1.0, tl.float32)
    if HOW[1] == "fp8":
        if HOW[0] == "pointers":  # Triton has no cast to fp8 from the integer zero of `fetch`
            block = fetch_each(operand[0], depth + tl.arange(0, BLOCK_K), k, 1, SUMMED)
        else:
            block = fetch(operand[0], depth, k, SUMMED, LINES, BLOCK_K, HOW[0])
        if len(operand) > 1:
            factor = fetch_each(operand[1], depth + tl.arange(0, 1), k, HOW[2], SUMMED)
            if factor.numel > 1 and factor.numel < LINES:  # one for each strip
                factor = tl.broadcast_to(tl.reshape(factor, (factor.numel, 1)), (factor.numel, LINES // factor.numel))
                factor = tl.expand_dims(tl.reshape(factor, (LINES,)), SUMMED)
    else:
        if HOW[1] == "plain":
            block = fetch(operand[0], depth, k, 1, LINES, BLOCK_K, HOW[0])
        else:
            block = fetch_weight(operand, depth, k, LINES, BLOCK_K, HOW)
        block = regroup(block, HOW[2]) if HOW[2] > 2 else block
        block = block if SUMMED == 1 else tl.trans(block)
    return block, factor


@triton.jit
def fetch_weight(operand, depth, k, LINES: tl.constexpr, BLOCK_K: tl.constexpr, HOW: tl.constexpr):
    """The [LINES, BLOCK_K] values of one step."""
    DTYPE: tl.constexpr = HOW[3]
    if HOW[1] == "int4" or HOW[1] == "e2m1":
        words = fetch(operand[0], depth // 32 * 4, tl.cdiv(k, 32) * 4, 1, LINES, BLOCK_K // 8, HOW[0])
        codes = unweave(words, HOW[1], DTYPE)
    else:
        codes = fetch(operand[0], depth, k, 1, LINES, BLOCK_K, HOW[0])
        codes = code_value(codes, HOW[1], HOW[8] if len(operand) > 1 else DTYPE)
    if len(operand) > 1:
        return apply_scales(codes, operand, depth, k, HOW[1], DTYPE, HOW[4], HOW[5], HOW[6], HOW[7], HOW[8], HOW[9])
    else:
        return codes - (nibble_bias(DTYPE) + 8).to(DTYPE) if HOW[1] == "int4" else codes


@triton.jit
def regroup(block, HELD: tl.constexpr):
    """Reorders a line's terms, alike in both operands, so that a thread's HELD neighbours come from one woven word."""
    pairs = tl.reshape(block, (block.shape[0], block.shape[1] // (4 * HELD), HELD // 2, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), block.shape)


@triton.jit
def add_product(left, right, acc, input_precision: tl.constexpr, out_dtype: tl.constexpr):
    """The tensor cores sum fp8 with few bits. A "promoted" step starts from zero, and is added in full fp32."""
    if input_precision == "promoted":
        # Triton would fold a plain addition back into the product.
        return tl.fma(tl.dot(left[0], right[0]), tl.broadcast_to(left[1] * right[1], acc.shape), acc)
    elif input_precision == "awaited":
        return awaited(tl.dot(left[0], right[0], acc))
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
def code_value(code, NAME: tl.constexpr, DTYPE: tl.constexpr):
    """What Triton has no type for travels as bytes."""
    if NAME == "e4m3":
        if code.shape[1] == 1:
            return from_e4m3(code).to(DTYPE)
        else:
            return e4m3_pairs(code, tl.float16 if tl.float32 == DTYPE else DTYPE).to(DTYPE)
    elif NAME == "e5m2":
        return from_e5m2(code).to(DTYPE)
    elif NAME == "e8m0":  # an fp32 exponent, but that the least is subnormal there, and the largest is NaN
        wide = code.to(tl.int32)
        bits = (wide << 23) | tl.where((wide == 0) | (wide == 255), 1 << 22, 0)
        return bits.to(tl.float32, bitcast=True).to(DTYPE)
    else:
        return code.to(DTYPE)


@triton.jit
def both_halves(pairs, DTYPE: tl.constexpr):
    """The two 16-bit floats in each int32 of a line, the low one first."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return tl.reshape(halves, (pairs.shape[0], halves.numel // pairs.shape[0]))


@triton.jit
def e4m3_pairs(codes, DTYPE: tl.constexpr):
    """To a 16-bit DTYPE, with integer ops that each take two neighbours. `ptx_fp8` replaces this."""
    low, high = evens_and_odds(codes)
    pairs = low.to(tl.int32) | (high.to(tl.int32) << 16)
    sizes = pairs & 0x007F007F
    nans = ((sizes + 0x00010001) & 0x00800080) * 0xFF  # only 0x7F carries, and that fills the exponent
    bits = (sizes << (DTYPE.fp_mantissa_width - 3)) | ((pairs & 0x00800080) << 8) | nans
    return both_halves(bits, DTYPE) * real(2.0 ** (DTYPE.exponent_bias - 7)).to(DTYPE)


@triton.jit
def unweave(words, ELEMENT: tl.constexpr, DTYPE: tl.constexpr):
    """In each run of four words, nibbles j and j + 4 of word q are terms 8j + 2q and the next: a pair goes at once."""
    # With a range of shifts, Triton would decode first, and then pass the values through shared memory.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    pairs = tl.permute(tl.reshape(pairs, (words.shape[0], words.shape[1] // 4, 4, 4)), (0, 1, 3, 2))
    FRACTION: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS: tl.constexpr = DTYPE.exponent_bias
    if ELEMENT == "int4":  # as the fraction of the power of two whose last bit is worth one
        pairs = mask_and_set(pairs, 0x000F000F, ((BIAS + FRACTION) << FRACTION) * 0x10001)
    else:  # the sign goes to the top, and the rest to where exponent and fraction meet, subnormals included
        pairs &= 0x000F000F
        pairs = ((pairs << 12) | (pairs << (FRACTION - 1))) & (((7 << (FRACTION - 1)) + 0x8000) * 0x10001 - 2**32)
    values = both_halves(pairs, DTYPE)
    return values if ELEMENT == "int4" else values * real(2.0 ** (BIAS - 1)).to(DTYPE)


@triton.jit
def nibble_bias(DTYPE: tl.constexpr):
    """What `unweave` leaves added to an int4 code."""
    return real(2.0**DTYPE.fp_mantissa_width)


@triton.jit
def apply_scales(
    codes,
    operand,
    depth,
    k,
    ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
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
    scales = code_value(fetch_each(operand[1], terms, k, DEEP, 1), SCALE, MATH)[:, :, None]
    if ZERO != "none":
        zeros = fetch_each(operand[2], terms, k, DEEP, 1).to(tl.float32)[:, :, None]
    if ELEMENT == "int4":
        values -= (nibble_bias(DTYPE) + (zeros if ZERO == "int" else 8)).to(MATH)
    elif ZERO == "int":
        values -= zeros.to(MATH)
    values = tl.reshape(values * scales + zeros if ZERO == "float" else values * scales, codes.shape).to(DTYPE)
    if CLIPPED:  # K ends inside a grain, and a term past it might not be finite
        values = tl.where(depth + tl.arange(0, codes.shape[1])[None, :] < k, values, real(0.0).to(DTYPE))
    return values
