"""Lists what a function's bytecode does with the names it can see, without running it.

One pass over the instructions keeps a stack of `Path`s, such as `self.layers[i].bias`, in place of values.
Whatever takes a path off the stack leaves a `Use`. It is always safe to say that a value escapes and go on
with `UNKNOWN`, so only the instructions that keep a path exact need rules of their own.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, Literal


@dataclass(frozen=True)
class Path:
    root: Literal["parameter", "cell", "global", "import", "super", "constant", "fresh", "unknown", "null"]
    name: Any = None  # for "super", the paths of the class and the instance
    steps: tuple[str | Path, ...] = ()  # attribute names and subscripts

    def then(self, step: str | Path) -> Path:
        return replace(self, steps=(*self.steps, step))


UNKNOWN = Path("unknown")
FRESH = Path("fresh")  # a container that the function built, and so may change
NULL = Path("null")  # the interpreter's filler beside a callee


@dataclass(frozen=True)
class Use:
    """What happens to the value at `path`.

    look     only its identity and type matter, as in `is None`
    escape   it goes where we do not follow, so anything may be done with it
    call     it is called with `args`, the last of which are named by `keywords`; None stands for `*args`
    store    one of its attributes is assigned
    builtin  it was taken for the builtin of its name, and must be that
    format   some value is turned into text
    doubt    the function does what `reason` says
    """

    how: Literal["look", "escape", "call", "store", "builtin", "format", "doubt"]
    path: Path
    line: int
    args: tuple[Path, ...] | None = None
    keywords: tuple[str, ...] = ()
    reason: str = ""


# Instructions without a rule, by what they do to the stack. None of them reads state, except through an operand.
_ONLY_POPS = re.compile(
    "NOP|NOT_TAKEN|RESUME|EXTENDED_ARG|MAKE_CELL|COPY_FREE_VARS|DELETE_FAST|GEN_START|JUMP_(?!IF_NOT_EXC).*|POP_.*"
    "|END_FOR|SETUP_FINALLY|RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_IF_NOT_EXC_MATCH"
    "|LIST_(APPEND|EXTEND)|SET_(ADD|UPDATE)|MAP_ADD|DICT_(UPDATE|MERGE)"
)
_ONLY_PUSHES = re.compile(
    "LOAD_(CLOSURE|ASSERTION_ERROR|COMMON_CONSTANT|FAST_AND_CLEAR)|RETURN_GENERATOR|PUSH_EXC_INFO"
)
_COMPUTES = re.compile(
    "(UNARY|BINARY|INPLACE|BUILD|UNPACK|FORMAT|CALL_INTRINSIC)_.*|COMPARE_OP|CONTAINS_OP|TO_BOOL|CONVERT_VALUE"
    "|LIST_TO_TUPLE|GET_(ITER|YIELD_FROM_ITER|LEN)|FOR_ITER|YIELD_(VALUE|FROM)|SEND|END_SEND|CLEANUP_THROW"
    "|MAKE_FUNCTION|SET_FUNCTION_ATTRIBUTE|(SETUP|BEFORE)_WITH|WITH_EXCEPT_START|CHECK_EXC_MATCH|MATCH_SEQUENCE"
)
_NEVER_FALLS_THROUGH = re.compile(
    "JUMP_(FORWARD|ABSOLUTE|BACKWARD.*)|RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE",
)
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_FUSED = {  # two instructions in one
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_INTROSPECTION = re.compile("__(dict|globals|builtins|closure|subclasses|getattribute)__|(gi|tb)_frame")


def parameters(code: CodeType) -> tuple[str, ...]:
    """The named parameters: first those that can be given by position, then the keyword-only ones."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def uses(code: CodeType) -> list[Use]:
    """Every use in `code`, and in the lambdas, comprehensions and functions defined inside it."""
    variables = {name: Path("parameter", name) for name in parameters(code)}
    variables |= {name: Path("cell", name) for name in code.co_freevars}
    return _Scan(code, variables, frozenset(code.co_freevars)).run()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in _FUSED:
            for opname, name in zip(_FUSED[instruction.opname], instruction.argval, strict=True):
                yield instruction._replace(opname=opname, argval=name)
        else:
            yield instruction


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _assignments(code: CodeType) -> Counter[str]:
    counts = Counter(op.argval for op in _instructions(code) if op.opname in ("STORE_FAST", "STORE_DEREF"))
    for inner in _nested(code):
        counts.update({name: count for name, count in _assignments(inner).items() if name in inner.co_freevars})
    return counts


class _Scan:
    """One pass over one code object. A variable keeps its path only if it holds nothing else all its life."""

    def __init__(self, code: CodeType, variables: dict[str, Path], captured: frozenset[str]) -> None:
        self.code = code
        self.captured = captured  # the variables that outlive a call of the outermost function
        self.line = code.co_firstlineno
        self.found: list[Use] = []
        self.stack: list[Path] = []
        self.keywords: tuple[str, ...] = ()  # of the coming call
        self.formatting = False
        assigned = _assignments(code)
        self.variables = {name: path for name, path in variables.items() if not assigned[name]}
        self.escape(*(path for name, path in variables.items() if assigned[name]))
        starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        not_local = {*code.co_varnames[: len(parameters(code)) + starred], *code.co_freevars}
        self.assigned_once = {name for name, count in assigned.items() if count == 1} - not_local

    def run(self) -> list[Use]:
        lines = dict(dis.findlinestarts(self.code))
        arriving: dict[int, list[list[Path]]] = {}  # the stacks that forward jumps bring to each offset
        reachable = True
        for op in _instructions(self.code):
            self.line = lines.get(op.offset) or self.line
            if op.offset in arriving:
                self.join(arriving.pop(op.offset) + ([self.stack] if reachable else []))
            jumps = op.opcode in dis.hasjrel or op.opcode in dis.hasjabs
            if jumps and op.argval > op.offset:
                before = self.stack.copy()
                self.step(op, jump=True)
                arriving.setdefault(op.argval, []).append(self.stack)
                self.stack = before
            self.step(op, jump=False)
            reachable = not _NEVER_FALLS_THROUGH.fullmatch(op.opname)
            if not reachable:
                self.stack = []
            if self.formatting and (jumps or not reachable):
                if op.opname != "RAISE_VARARGS":  # the text of an error decides nothing
                    self.use("format", UNKNOWN)
                self.formatting = False
        for inner in _nested(self.code):
            shared = {name: path for name, path in self.variables.items() if name in inner.co_freevars}
            self.found += _Scan(inner, shared, self.captured.intersection(inner.co_freevars)).run()
        return self.found

    def join(self, stacks: list[list[Path]]) -> None:
        """Keeps what all the branches agree on. A handler starts with an empty stack, so count from the top."""
        depth = max(map(len, stacks))
        self.stack = []
        for paths in zip(*([UNKNOWN] * (depth - len(stack)) + stack for stack in stacks), strict=True):
            agree = len(set(paths)) == 1
            if not agree:
                self.escape(*paths)
            self.stack.append(paths[0] if agree else UNKNOWN)

    def step(self, op: dis.Instruction, jump: bool) -> None:
        name, value, count = op.opname, op.argval, op.arg or 0
        effect = dis.stack_effect(op.opcode, op.arg, jump=jump)
        push = self.stack.append
        if name == "LOAD_FAST" and value in self.code.co_cellvars + self.code.co_freevars:
            push(UNKNOWN)  # the cell itself, on its way into a closure
        elif name in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF"):
            self.assigned_once.discard(value)  # in a loop, the assignment may come further down
            push(self.variables.get(value, UNKNOWN))
        elif name in ("STORE_FAST", "STORE_DEREF"):
            self.assign(value, *self.pop(1))
        elif name == "LOAD_CONST":
            self.formatting |= isinstance(value, str) and ("%s" in value or "%r" in value)
            push(Path("constant", value) if isinstance(value, (int, str, tuple)) else UNKNOWN)
        elif name == "LOAD_GLOBAL":
            self.stack += [NULL] * (effect - 1) + [Path("global", value)]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            (owner,) = self.pop(1)
            self.stack += [NULL] * effect + [self.attribute(owner, value)]
        elif name == "LOAD_SUPER_ATTR":
            function, *args = self.pop(3)
            self.use("builtin", function)
            self.stack += [NULL] * (effect + 2) + [self.attribute(Path("super", tuple(args)), value)]
        elif name == "BINARY_SUBSCR":
            owner, index = self.pop(2)
            push(owner.then(index))
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            operands = self.pop(-effect)
            owner = operands.pop(0 if name == "DELETE_SUBSCR" else 1)
            self.escape(owner.then("__delitem__" if name == "DELETE_SUBSCR" else "__setitem__"), *operands)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            *stored, owner = self.pop(-effect)
            self.escape(*stored)
            self.use("store", owner, reason=f"assigns to the attribute {value!r}")
            self.look(owner.then(value))  # it may be a property
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL", "DELETE_DEREF"):
            self.doubt(f"assigns to {value!r}, which outlives the call")
        elif name == "IMPORT_NAME":
            level, names = self.pop(2)
            if level.name:
                self.doubt("has a relative import")
            push(Path("import", value if names.name else value.partition(".")[0]))
        elif name == "IMPORT_FROM":
            push(self.stack[-1].then(value))
        elif name in ("IS_OP", "POP_TOP") or name.endswith("_NONE"):
            self.look(*self.pop(2 if name == "IS_OP" else 1))
            self.stack += [UNKNOWN] * (name == "IS_OP")
        elif name == "PUSH_NULL":
            push(NULL)
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[count]
        elif name == "PRECALL":
            pass  # the CALL that follows takes the arguments
        elif name in ("CALL", "CALL_METHOD", "CALL_FUNCTION", "CALL_KW", "CALL_FUNCTION_KW"):
            if name.endswith("_KW"):
                self.keywords = self.pop(1)[0].name
            self.call(*self.pop_call(count + (1 if name.startswith("CALL_FUNCTION") else 2)))
        elif name == "CALL_FUNCTION_EX":
            callee, *packed = self.pop_call(1 - effect)
            self.escape(*packed)
            self.use("call", callee)
            push(UNKNOWN)
        elif name == "SWAP":
            top = self.pop(count)
            top[0], top[-1] = top[-1], top[0]
            self.stack += top
        elif name in _ROTATIONS or name == "ROT_N":
            *rest, last = self.pop(_ROTATIONS.get(name, count))
            self.stack += [last, *rest]
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            top = self.pop(count or effect)
            self.stack += top + top[:effect]
        elif name in ("BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_TUPLE"):
            self.escape(*self.pop(1 - effect))
            push(FRESH)
        elif _ONLY_POPS.fullmatch(name):
            self.escape(*self.stack[-1:] if name.endswith("_OR_POP") else (), *self.pop(-effect))
        elif _ONLY_PUSHES.fullmatch(name):
            self.stack += [UNKNOWN] * effect
        elif _COMPUTES.fullmatch(name):
            self.formatting |= name.startswith("FORMAT")
            operands = self.pop(0 if name.startswith("BUILD") and effect > 0 else max(1, 1 - effect))
            self.escape(*operands)
            self.stack += [UNKNOWN] * (len(operands) + effect)
        else:
            self.doubt(f"uses the instruction {name}")

    def assign(self, name: str, path: Path) -> None:
        if name in self.captured:
            self.doubt(f"assigns to {name!r}, which outlives the call")
        elif name in self.assigned_once:
            self.variables[name] = path
            self.look(path)
        else:
            self.escape(path)

    def attribute(self, owner: Path, name: str) -> Path:
        if _INTROSPECTION.fullmatch(name):
            self.doubt(f"reads {name}")
        self.formatting |= name in ("format", "format_map")
        return owner.then(name)

    def call(self, callee: Path, *args: Path) -> None:
        """Builtins that only spell an attribute become one, so that their object need not escape."""
        keywords, self.keywords = self.keywords, ()
        builtin = callee.name if callee.root == "global" and not callee.steps and not keywords else None
        name = args[1].name if len(args) > 1 and args[1].root == "constant" and not args[1].steps else None
        result = UNKNOWN
        if builtin in ("getattr", "hasattr") and isinstance(name, str):
            self.escape(self.attribute(args[0], name), *args[2:])
        elif builtin == "type" and len(args) == 1:
            result = args[0].then("__class__")
        elif builtin == "super" and self.code.co_argcount:
            implicit = (self.variables.get(each, UNKNOWN) for each in ("__class__", self.code.co_varnames[0]))
            result = Path("super", args or tuple(implicit))
        else:
            self.use("call", callee, args=args, keywords=keywords)
            self.stack.append(UNKNOWN)
            return
        self.use("builtin", callee)
        self.stack.append(result)

    def pop(self, count: int) -> list[Path]:
        return [self.stack.pop() if self.stack else UNKNOWN for _ in range(count)][::-1]

    def pop_call(self, count: int) -> list[Path]:
        """The callee and its arguments. Which side of the callee the filler lies on varies with the version."""
        return [path for path in self.pop(count) if path != NULL]

    def use(self, how: Any, path: Path, **details: Any) -> None:
        self.found.append(Use(how, path, self.line, **details))

    def escape(self, *paths: Path) -> None:
        for path in paths:
            if path not in (UNKNOWN, FRESH, NULL):
                self.use("escape", path)

    def look(self, *paths: Path) -> None:
        for path in paths:
            # Looking at a value already pins its class.
            self.use("look", replace(path, steps=path.steps[:-1]) if path.steps[-1:] == ("__class__",) else path)

    def doubt(self, reason: str) -> None:
        self.use("doubt", UNKNOWN, reason=reason)
