"""Rules for the activations of torch.nn.functional, and for the ops that their gradients are traced to."""

from __future__ import annotations

import math

from gemmsmith._epilogue.arithmetic import clamp
from gemmsmith._epilogue.rules import lowers
from gemmsmith._epilogue.scalar import (
    Operand,
    Unsupported,
    Value,
    exceeds,
    exp,
    expm1,
    literal,
    log1p,
    maximum,
    minimum,
    normal_cdf,
    select,
    sigmoid,
    tanh,
    tanh_cdf,
)

lowers("sigmoid")(sigmoid)
lowers("tanh")(tanh)


@lowers("sigmoid_backward")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@lowers("tanh_backward")
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@lowers("logit_backward")
def logit_backward(grad: Value, x: Value, eps: Value | None = None) -> Value:
    slope = grad / (x * (1 - x))
    unclamped = select((x < 0) | (x > 1), math.nan, slope)
    return unclamped if eps is None else select(eps < 0, unclamped, select((x < eps) | (x > 1 - eps), 0, slope))


@lowers("relu")
def relu(x: Value) -> Value:
    return maximum(x, 0)


@lowers("threshold")
def threshold(x: Value, edge: Value, value: Value) -> Value:
    return select(x <= edge, value, x)


@lowers("threshold_backward")
def threshold_backward(grad: Value, x: Value, edge: Value) -> Value:
    return select(x <= edge, 0, grad)


@lowers("hardtanh")
def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return clamp(x, low, high)


@lowers("hardtanh_backward")
def hardtanh_backward(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return select((x <= low) | (x >= high), 0, grad)


@lowers("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return select(exceeds(x, 0), x, x * slope)


@lowers("leaky_relu_backward", "_prelu_kernel_backward[0]", unread=(3,))
def leaky_relu_backward(grad: Value, x: Value, slope: Value) -> Value:
    return select(x > 0, grad, grad * slope)


@lowers("_prelu_kernel_backward[1]", unread=(2,))
def prelu_slope_backward(grad: Value, x: Value) -> Value:
    return select(exceeds(x, 0), 0, grad * x)


# Outside training, the forward op is traced as leaky_relu.
@lowers("rrelu_with_noise_backward", unread=(2, 6))
def rrelu_backward(grad: Value, x: Value, lower: Value, upper: Value, training: Value) -> Value:
    if literal(training) != 0:
        raise Unsupported("rrelu draws random slopes in training")
    return leaky_relu_backward(grad, x, (lower + upper) * 0.5)


@lowers("elu")
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return select(exceeds(x, 0), x, expm1(x * input_scale) * alpha) * scale


@lowers("elu_backward")
def elu_backward(grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: Value, x: Value) -> Value:
    below = select(is_result > 0, x + alpha * scale, exp(x * input_scale) * (alpha * scale))
    return select(x <= 0, grad * input_scale * below, grad * scale)


@lowers("celu")
def celu(x: Value, alpha: Operand = 1) -> Value:
    return select(exceeds(x, 0), x, expm1(x / alpha) * alpha)


@lowers("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * (tanh_cdf(x) if approximate == "tanh" else normal_cdf(x))


@lowers("gelu_backward")
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        tail = tanh_cdf(-abs(x))  # 1 - cdf would lose digits that x ** 3 then magnifies
        cdf = select(exceeds(x, 0), 1 - tail, tail)
        scale = math.sqrt(8 / math.pi)
        density = tail * (1 - tail) * (x * x * (3 * 0.044715 * scale) + scale)
    else:
        cdf = normal_cdf(x)
        density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


@lowers("silu")
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@lowers("silu_backward")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _mish_gate(x: Value) -> Value:
    """tanh(softplus(x)), which is a ratio of polynomials in exp(x). From 20 on it is 1."""
    e = exp(minimum(x, 20))
    top = e * (e + 2)
    return top / (top + 2)


@lowers("mish")
def mish(x: Value) -> Value:
    return x * _mish_gate(x)


@lowers("mish_backward")
def mish_backward(grad: Value, x: Value) -> Value:
    gate = _mish_gate(x)
    # Whatever error the gate has at 1, a large x must not multiply it.
    return grad * (gate + select(exceeds(x, 20), x * 0, x * sigmoid(x) * (1 - gate * gate)))


@lowers("softplus")
def softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    scaled = x * beta
    return select(exceeds(scaled, threshold), x, log1p(exp(scaled)) / beta)


@lowers("softplus_backward")
def softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    scaled = x * beta
    return select(exceeds(scaled, threshold), grad, grad * sigmoid(scaled))


@lowers("log_sigmoid_forward[0]")
def log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@lowers("log_sigmoid_forward[1]")
def log_sigmoid_buffer(x: Value) -> Value:
    """Scratch for the CPU's backward op. No rule reads it."""
    return exp(-abs(x))


@lowers("log_sigmoid_backward", unread=(2,))
def log_sigmoid_backward(grad: Value, x: Value) -> Value:
    return grad * sigmoid(-x)


@lowers("hardshrink")
def hardshrink(x: Value, width: Operand = 0.5) -> Value:
    return select(abs(x) <= width, 0, x)


@lowers("softshrink")
def softshrink(x: Value, width: Operand = 0.5) -> Value:
    return x - clamp(x, -width, width)


@lowers("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Value, x: Value, width: Value) -> Value:
    return select(abs(x) <= width, 0, grad)


@lowers("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return clamp(x + 3, 0, 6) * (1 / 6)


@lowers("hardsigmoid_backward")
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return select(abs(x) < 3, grad * (1 / 6), 0)


@lowers("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@lowers("hardswish_backward")
def hardswish_backward(grad: Value, x: Value) -> Value:
    return select(x <= -3, 0, select(x < 3, grad * (x * (1 / 3) + 0.5), grad))
