"""No name, path or line of the user's changes the code that is generated."""

import ast
import linecache
import re
import types

import paper
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import gemmsmith as gs

# Each can end a line of Python as a comment.
REMARKS = [
    "''' \"\"\" */ /* // # {0} %s",
    "é 名 \u2028x = 1\x0c\x85",
    "tl.device_assert( griddepcontrol.wait ??/",
    "\\",
]
NAMES = [*REMARKS, "a\nb = 1\r\n#include <c>\\\n", "\udc80"]


def epilogue_in(file, remark):
    """One whose file, function, variable and attribute have odd names, and whose line ends with a remark."""
    text = f"def é(acc, 名):\n    return (acc * 名).tanh(), acc.sum(-1)  # {remark}\n"
    linecache.cache[file] = len(text), None, [f"{line}\n" for line in text.split("\n")], file
    (code,) = (one for one in compile(text, "plain.py", "exec").co_consts if isinstance(one, types.CodeType))
    return types.FunctionType(code.replace(co_filename=file, co_name=file, co_varnames=("acc", file)), globals())


def without_comments(source, target):
    """As a compiler reads it."""
    if target != "h100":
        return ast.dump(ast.parse(source))
    joined = re.sub(r"(\\|\?\?/)\s*\n", "", source.encode().decode())
    return re.sub(r"//[^\r\n]*|/\*.*?\*/", "", joined, flags=re.DOTALL)


@pytest.mark.parametrize("target", ["h100", "a100"])
def test_kernels_differ_only_in_comments(target):
    x, w, gain = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((64, 64), (512, 64), 512))

    def sources(file, remark):
        with paper.without_compilers():
            return [
                k.source for k in gs.explain(gs.linear, x, w, epilogue_in(file, remark), gain, target=target).kernels
            ]

    plain = [without_comments(source, target) for source in sources("plain.py", "")]
    for place, name in enumerate(NAMES):
        odd = sources(name, REMARKS[place % len(REMARKS)])
        assert "return (acc * 名)" in odd[0]
        assert [without_comments(source, target) for source in odd] == plain


def test_a_captures_name_is_only_a_name(plain):
    x, w = plain.operands(4, 8, 8)
    for name in NAMES:
        held = {name: torch.zeros_like(x)}

        def epilogue(acc, held=held, name=name):
            return acc * 0 + held[name]

        for value in (1, 2):
            held[name] = torch.full_like(x, value)
            assert torch.equal(plain.linear(x, w, epilogue), held[name])


@pytest.mark.parametrize("name", [REMARKS[0] + REMARKS[1] + "\\", NAMES[-2]], ids=["marks", "lines"])
def test_an_ops_text_can_stand_in_inductors_comments_and_docstrings(name, fresh_compiler):
    epilogue, texts = epilogue_in(name, REMARKS[0]), []
    x, w, gain = torch.randn(4, 32), torch.randn(8, 32), torch.randn(8)
    q = gs.quantize(w, "int8")

    def layer(x):
        return gs.linear(x, q, epilogue, gain), gs.grouped_matmul([x, x], [w.T, w.T], None, epilogue, gain)

    def note(module, _):
        ours = (node for node in module.graph.nodes if "gemmsmith" in str(node.target))
        texts.extend(argument for node in ours for argument in node.args if isinstance(argument, str))
        return module.forward

    with torch.no_grad():
        torch.testing.assert_close(
            torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=note))(x), layer(x)
        )

    assert sum("tanh" in text for text in texts) == 2
    assert all(text.isascii() and text.isprintable() and '"""' not in text for text in texts)
