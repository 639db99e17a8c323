"""`captures.read` sees every change to what an epilogue reads."""

import collections
import collections.abc
import functools
import operator
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captured import ACC, Box, Layer, Mode, Pair, Scale, Settings, setter, snapshot, vector
from torch import nn

# Each case returns an epilogue, then changes to what it reads. Every change in turn alters the eager result.
CHANGES = []
changes = CHANGES.append


@changes
def cell():
    scale, bias = 2.0, vector()

    def new_scale():
        nonlocal scale
        scale = 3.0

    def new_bias():
        nonlocal bias
        bias = vector(2.0)

    return (lambda acc: acc * scale + bias), new_scale, new_bias


@changes
def function_in_a_cell():
    activation = F.gelu

    def use(function):
        nonlocal activation
        activation = function

    return (lambda acc: activation(acc)), *(functools.partial(use, f) for f in (F.silu, torch.relu, lambda x: -x))


@changes
def global_and_shadowed_builtin():
    scope = {"SCALE": 2.0}
    epilogue = eval("lambda acc: abs(acc) * SCALE", scope)
    return epilogue, lambda: scope.update(SCALE=3.0), lambda: scope.update(abs=torch.neg)


@changes
def module_attribute():
    config = types.ModuleType("config")
    config.SCALE = 2.0
    return (lambda acc: acc * config.SCALE), setter(config, "SCALE", 3.0)


@changes
def defaults():
    def epilogue(acc, scale=2.0, *, shift=1.0):
        return acc * scale + shift

    return epilogue, setter(epilogue, "__defaults__", (3.0,)), lambda: epilogue.__kwdefaults__.update(shift=2.0)


@changes
def layer_as_a_default():
    layer = Layer()
    return (lambda acc, layer=layer: acc + layer.bias), setter(layer, "bias", nn.Parameter(vector(2.0)))


@changes
def replaced_code():
    def helper(x):
        return x + 1

    return (lambda acc: helper(acc)), setter(helper, "__code__", (lambda x: x + 2).__code__)


@changes
def function_attribute():
    def helper(x):
        return x * helper.scale

    helper.scale = 2.0
    return helper, setter(helper, "scale", 3.0)


@changes
def nested_attributes_and_submodules():
    layer = Layer()
    return (
        lambda acc: layer.act(acc) * layer.config.scale + layer.bias,
        setter(layer.config, "scale", 3.0),
        setter(layer, "config", Box(scale=4.0)),
        setter(layer.act, "approximate", "tanh"),
        setter(layer, "act", nn.SiLU()),
        lambda: setattr(layer.act, "forward", torch.tanh),
    )


@changes
def object_passed_to_helpers():
    layer = Layer()

    def inner(x, *, owner):
        config = owner.config
        return x * config.scale

    def outer(x, owner):
        return torch.cat([inner(part, owner=owner) for part in x.chunk(2)])

    return (lambda acc: outer(acc, layer)), setter(layer.config, "scale", 3.0)


@changes
def property_and_method():
    box = Box(scale=2.0)
    return (lambda acc: box.scaled(acc) + box.doubled), setter(box, "scale", 3.0), setter(box, "scaled", torch.neg)


@changes
def object_returned_by_a_helper():
    one, other = Box(scale=2.0), Box(scale=3.0)

    def choose(x):
        return one if x.dim() == 1 else other

    return (lambda acc: acc * choose(acc).doubled), setter(other, "scale", 4.0)


@changes
def class_attribute():
    class Local(Box):
        pass

    box = Local()
    return (
        lambda acc: box.by_class(acc) + box.factor + type(box).factor,
        setter(Local, "factor", 3.0),
        setter(box, "factor", 4.0),
        setter(Local, "by_class", staticmethod(torch.neg)),
    )


@changes
def bound_method():
    box = Box(scale=2.0)
    return box.scaled, setter(box, "scale", 3.0)


@changes
def partial():
    def epilogue(box, acc, shift):
        return acc * box.scale + shift

    box = Box(scale=2.0)
    bound = functools.partial(epilogue, box, shift=1.0)
    return bound, setter(box, "scale", 3.0), lambda: bound.keywords.update(shift=vector(2.0))


@changes
def callable_object_with_slots():
    class Shift:
        __slots__ = ("by",)

        def __call__(self, acc):
            return acc + getattr(self, "by", 0.0)

    shift = Shift()
    return shift, setter(shift, "by", 1.0), setter(shift, "by", 2.0)


@changes
def special_methods():
    class Gain:
        def __rmul__(self, x):
            return x * self.gain

    gain = Gain()
    gain.gain = 2.0
    return (lambda acc: acc * gain if gain else acc), setter(gain, "gain", 3.0), setter(Gain, "__len__", lambda _: 0)


@changes
def attribute_that_appears():
    box = Box(enabled=False)
    return (
        lambda acc: acc * (box.scale if box.enabled else 1) + (box.shift if hasattr(box, "shift") else 0),
        lambda: vars(box).update(enabled=True, scale=2.0),
        setter(box, "scale", 3.0),
        setter(box, "shift", 1.0),
    )


@changes
def missing_attribute_that_is_caught():
    layer = Layer()

    def epilogue(acc):
        try:
            return acc + layer.extra
        except AttributeError:
            return acc

    return epilogue, lambda: layer.register_buffer("extra", vector())


@changes
def user_module():
    module = Scale()
    return (
        module,
        setter(module, "scale", 3.0),
        setter(module, "weight", nn.Parameter(vector(2.0))),
        setter(module, "shift", vector(2.0)),
        module.eval,
    )


@changes
def inherited_forward():
    class Negated(Scale):
        def forward(self, x):
            return -super().forward(x)

    module = Negated()
    return module, setter(module, "scale", 3.0)


@changes
def sequential():
    stack = nn.Sequential(nn.LayerNorm(4), Scale(), nn.PReLU())
    return (
        stack,
        setter(stack[0], "eps", 0.5),
        setter(stack[1], "scale", 3.0),
        setter(stack[2], "weight", nn.Parameter(torch.ones(1))),
        lambda: stack.append(nn.Tanh()),
        lambda: stack.__setitem__(3, nn.Sigmoid()),
    )


@changes
def module_containers():
    acts, biases = nn.ModuleDict({"a": nn.LeakyReLU()}), nn.ParameterList([vector()])
    return (
        lambda acc: acts["a"](acc) + sum(biases),
        setter(acts["a"], "negative_slope", 0.5),
        lambda: biases.append(vector()),
    )


@changes
def one_layer_of_many():
    layers = nn.ModuleList([Layer(), Layer()])
    return (lambda acc: acc + layers[-1].bias), setter(layers[1], "bias", nn.Parameter(vector(2.0)))


@changes
def containers():
    terms = [vector(), (2.0, {"x": vector()})]

    def epilogue(acc):
        parts = []
        for term in terms:
            parts.append(term if isinstance(term, torch.Tensor) else term[0] * sum(term[1].values()))
        for part in parts:
            acc += part
        return acc

    return (
        epilogue,
        lambda: terms[1][1].update(x=vector(2.0)),
        lambda: terms[1][1].update(y=1.0),
        lambda: terms.append(vector()),
    )


@changes
def subscripts():
    table = {"gelu": F.gelu, "relu": F.relu, "unused": random.random}
    choice = Box(name="gelu", biases=[vector(), vector(2.0)], index=0)
    return (
        lambda acc: table[choice.name](acc) + choice.biases[choice.index],
        setter(choice, "name", "relu"),
        setter(choice, "index", -1),
        lambda: table.update(relu=torch.tanh),
    )


@changes
def records_in_a_list():
    records = [Settings(2.0, vector()), Pair(2.0, vector()), types.SimpleNamespace(scale=2.0, bias=vector())]
    return (
        lambda acc: sum(acc * each.scale + each.bias for each in records),
        setter(records[0], "scale", 3.0),
        lambda: records.__setitem__(1, Pair(3.0, records[1].bias)),
        setter(records[2], "bias", vector(2.0)),
    )


@changes
def inherited_special_methods():
    class Options(collections.abc.Sequence):
        def __getitem__(self, index):
            return self.names[index]

        def __len__(self):
            return len(self.names)

    options = Options()
    options.names = []
    return (lambda acc: acc + ("shift" in options)), lambda: options.names.append("shift")


@changes
def constructed_records():
    box = Box(scale=2.0)

    def epilogue(acc):
        return Pair(1.0, acc).bias * Settings(box.scale, acc).scale

    return epilogue, setter(box, "scale", 3.0)


@changes
def enums_slices_dtypes_and_sets():
    box = Box(mode=Mode.UP, columns=slice(0, 2), dtype=torch.float32, flags={"a"})
    return (
        lambda acc: (acc if box.mode is Mode.UP else -acc)[:, box.columns].to(box.dtype) + ("b" in box.flags),
        setter(box, "mode", Mode.DOWN),
        setter(box, "columns", slice(1, 3)),
        setter(box, "dtype", torch.bfloat16),
        lambda: box.flags.add("b"),
    )


@changes
def enum_value():
    box = Box(mode=Mode.UP)
    return (lambda acc: acc * box.mode.value), setter(box, "mode", Mode.DOWN)


@changes
def identity_of_objects():
    box = Box(one=Box(), other=Box())
    return (lambda acc: acc if box.one is box.other else -acc), setter(box, "one", box.other), setter(box, "one", Box())


@changes
def numpy_numbers():
    box = Box(scale=np.float32(2))
    return (lambda acc: acc * box.scale), setter(box, "scale", np.float32(3)), setter(box, "scale", np.float64(4))


@changes
def attributes_of_tensors():
    weight = nn.Parameter(vector())
    weight.scale, weight.std, weight.grad = 2.0, 1.0, vector()
    return (
        lambda acc: acc * weight.float().scale * weight.std + weight.grad + weight.requires_grad,
        setter(weight, "scale", 3.0),
        setter(weight, "std", 2.0),
        setter(weight, "grad", vector(2.0)),
        setter(weight, "requires_grad", False),
    )


@changes
def method_of_a_tensor():
    box = Box(method=vector(2.0).add)
    return (
        lambda acc: box.method(acc),
        lambda: setattr(box, "method", box.method.__self__.mul),
        setter(box, "method", vector(3.0).mul),
    )


@changes
def autograd_function():
    box = Box(scale=2.0, slope=1.0)

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            ctx.save_for_backward(x)
            return x * scale

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * ctx.scale * box.slope, None

    class Negated(torch.autograd.Function):
        forward = staticmethod(lambda x, scale: -x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: (grad * box.slope, None))

    box.function = Scaled.apply
    return (
        lambda acc: box.function(acc, box.scale) + Scaled.apply(acc, 1.0),
        setter(box, "scale", 3.0),
        setter(box, "slope", 2.0),
        setter(box, "function", Negated.apply),
    )


@changes
def decorators_and_context_managers():
    box = Box(scale=2.0, shift=1.0)

    @torch.no_grad()
    def helper(x):
        return x * box.scale

    def epilogue(acc):
        with torch.no_grad():
            shift = acc + box.shift
        return helper(acc) + shift

    return epilogue, setter(box, "scale", 3.0), setter(box, "shift", 2.0)


@changes
def higher_order_builtins_and_recursion():
    box = Box(scale=2.0)

    def repeat(x, count):
        return x if count == 0 else repeat(box.scaled(x), count - 1)

    return (lambda acc: functools.reduce(operator.add, map(repeat, [acc, acc], [1, 2]))), setter(box, "scale", 3.0)


@changes
def variable_assigned_later_in_a_loop():
    box = Box(scale=2.0)

    def epilogue(acc):
        for step in range(2):
            if step:
                acc = acc * later.scale  # noqa: F821
            later = box  # noqa: F841
        return acc

    return epilogue, setter(box, "scale", 3.0)


@changes
def variable_assigned_by_a_nested_function():
    one, other = Box(scale=2.0), Box(scale=3.0)

    def epilogue(acc):
        chosen = one

        def switch():
            nonlocal chosen
            chosen = other

        switch()
        return acc * chosen.scale

    return epilogue, setter(other, "scale", 4.0)


@changes
def starred_arguments():
    box, options = Box(scale=2.0), {"shift": 1.0}

    def helper(x, owner=box, shift=0.0):
        return x * owner.scale + shift

    return (lambda *args: helper(*args, **options)), setter(box, "scale", 3.0), lambda: options.update(shift=2.0)


@changes
def starred_parameter_that_may_be_replaced():
    box, others = Box(scale=2.0), [Box(scale=1.0)]

    def helper(x, *owners):
        if x.dim() == 1:
            owners = others
        return x * owners[0].scale

    return (lambda acc: helper(acc, box)), setter(box, "scale", 3.0)


@changes
def constructor_that_calls_a_method():
    box = Box(scale=2.0)

    class Gain:
        def __init__(self):
            self.value = self.update()

        def update(self):
            return box.scale

    return (lambda acc: acc * Gain().value), setter(box, "scale", 3.0)


@changes
def any_string_as_a_name():
    names = ["a b", "class", "\ufb01", "'\"\\\n{0}"]
    box, table = Box(**dict.fromkeys(names, 1.0), fi=5.0), dict.fromkeys(names, 1.0)
    source = " + ".join(f"getattr(box, {name!r}) + table[{name!r}]" for name in names)
    epilogue = eval(f"lambda acc: acc + {source}", {"box": box, "table": table})
    return epilogue, *(functools.partial(each.update, {name: 2.0}) for each in (vars(box), table) for name in names)


def outcome(epilogue):
    acc = ACC.clone().requires_grad_()
    result = epilogue(acc.clone())
    gradient = torch.autograd.grad(result.sum(), acc)[0].tolist() if result.requires_grad else None
    return result.dtype, result.tolist(), gradient


@pytest.mark.parametrize("case", CHANGES, ids=lambda case: case.__name__)
def test_a_change_to_the_result_changes_the_key_or_the_tensors(case):
    epilogue, *steps = case()
    history = [(snapshot(epilogue), outcome(epilogue))]
    for step in steps:
        assert snapshot(epilogue)[:2] == history[-1][0][:2]
        step()
        now, result = snapshot(epilogue), outcome(epilogue)
        assert result != history[-1][1], "the case changes nothing"
        assert all(now[:2] != before[:2] for before, earlier in history if earlier != result)
        history.append((now, result))
