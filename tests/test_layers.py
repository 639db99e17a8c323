"""Imports point one way, heavy ones wait until they are needed, and private torch names stay in one file."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "src" / "gemmsmith"

# A module imports only from its own line and those below it.
LAYERS = [
    ["__main__"],
    ["_cli"],
    ["compat"],
    ["__init__"],
    ["_checkpoints"],
    ["_models"],
    ["_explain", "_flex", "_loss"],
    ["_moe"],
    ["_loss_chunks"],
    ["_loss_logits"],
    ["_inner"],
    ["_grouped"],
    ["_products", "_operators", "_scaled_mm"],
    ["_fuse", "_registration"],
    ["_compile"],
    ["_list_call"],
    ["_call", "_list_autograd", "_list_members", "_list_outs"],
    ["_sharding"],
    ["_compile.encode", "_compile.replay"],
    ["_autograd", "_unfused", "_product_gradients"],
    ["_tuner"],
    ["_run", "_list_run"],
    ["_tables"],
    ["_two_steps", "_lowering"],
    ["_prepare", "_outs", "_warn"],
    ["_request", "_overlap"],
    ["_quantized"],
    ["_backends.hopper", "_backends.triton"],
    ["_backends.reference"],
    ["_backends"],
    ["_cache"],
    ["_epilogue"],
    ["_dynamo"],
    ["_ir", "_formats", "_problem", "_target", "_errors", "_torch", "_bounded", "_invariance", "_timing"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def name_of(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


PATHS = {name_of(path): path for path in sorted(PACKAGE.rglob("*.py"))}


def owner(name, known):
    """The longest start of a dotted name that is in `known`."""
    while name and name not in known:
        name = name.rpartition(".")[0]
    return name


def nodes(module):
    return ast.walk(ast.parse(PATHS[module].read_text(encoding="utf-8")))


def imported_names(module):
    """The full dotted name of all that a module imports, inside functions too."""
    package = ".".join(PATHS[module].parent.relative_to(PACKAGE.parent).parts)
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def imported_modules(module):
    ours = (name.partition(".")[2] for name in imported_names(module) if name.partition(".")[0] == "gemmsmith")
    return {owner(name, PATHS) or "__init__" for name in ours}


def test_every_module_has_a_layer():
    assert [module for module in PATHS if not owner(module, DEPTH)] == []


def test_imports_point_down():
    depth = {module: DEPTH[layer] for module in PATHS if (layer := owner(module, DEPTH))}
    edges = [(module, other) for module in depth for other in imported_modules(module) if other in depth]

    assert ("_backends.hopper.nvrtc", "_cache") in edges
    assert [f"{module} imports {other}" for module, other in edges if depth[other] < depth[module]] == []


def test_imports_form_no_cycle_within_a_layer():
    graph = {module: imported_modules(module) - {module} for module in PATHS}

    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(PATHS)


def test_private_torch_names_stay_in_one_file():
    def private_names(module):
        attributes = (ast.unparse(node) for node in nodes(module) if isinstance(node, ast.Attribute))
        dotted = (name.split(".") for name in (*imported_names(module), *attributes))
        return {
            ".".join(parts)
            for parts in dotted
            # ATen's own op names, such as torch.ops.aten._to_copy, are stable whatever their spelling.
            if parts[0] == "torch" and parts[1:2] != ["ops"]
            if any(part.startswith("_") and not part.endswith("__") for part in parts)
        }

    found = {module: names for module in PATHS if (names := private_names(module))}

    assert found.keys() == {"_torch", "_dynamo"}, found  # the second waits for torch.compile


def test_importing_loads_nothing_heavy_and_leaves_cuda_alone():
    # A CUDA build of torch may load cuda.bindings itself, so only what gemmsmith adds counts.
    code = """
import sys, torch
before = set(sys.modules)
import gemmsmith
assert not torch.cuda.is_initialized()
print(*set(sys.modules) - before)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    heavy = {
        "cuda",
        "triton",
        "torch._dynamo",
        "torch._inductor",
        "torch.distributed.tensor",
        "sympy",
        "rich",
        "matplotlib",
    }

    assert done.returncode == 0, done.stderr
    assert "gemmsmith" in done.stdout.split()
    assert [name for name in done.stdout.split() if owner(name, heavy)] == []
