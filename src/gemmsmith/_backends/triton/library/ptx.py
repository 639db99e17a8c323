"""NVIDIA's instructions for what `hardware` spells portably. Those marked ftz take subnormals for zero."""

import triton
import triton.language as tl


@triton.jit
def instruction(NAME: tl.constexpr, x):
    return tl.inline_asm_elementwise(NAME + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def quick_exp2(x):
    return instruction("ex2.approx.ftz.f32", x)


@triton.jit
def quick_log2(x):
    return instruction("lg2.approx.ftz.f32", x)


@triton.jit
def quick_inverse(x):
    return instruction("rcp.approx.ftz.f32", x)


@triton.jit
def quick_tanh(x):
    return instruction("tanh.approx.f32", x)


@triton.jit
def awaited(acc):
    """A use of the sum, so that Triton waits for its product. The assembler drops the move."""
    return instruction("mov.b32", acc)


@triton.jit
def stop_if(wrong):
    """An assertion would be a call, and a call makes the tensor cores' asynchronous instructions wait in turn."""
    trap: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p trap; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(trap, "=r,r", [wrong.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def mask_and_set(x, MASK: tl.constexpr, BITS: tl.constexpr):
    """Left to itself, the assembler gives each constant an instruction."""
    operands = [x, tl.full(x.shape, MASK, tl.int32), tl.full(x.shape, BITS, tl.int32)]
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
