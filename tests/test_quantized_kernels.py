"""The Hopper main loops for 8-bit tensor cores and for decoded weights, on codes that the tests make themselves."""

import itertools
import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from epilogues import swiglu
from harness import ON_HOPPER, assert_close
from sass import disassembled, early_writes

from gemmsmith import _run, _target
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._epilogue.trace import trace
from gemmsmith._prepare import Settings, Work, prepare
from gemmsmith._problem import Coding, NoDirectPath

BF16, F16, F32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
E8M0, INT8 = torch.float8_e8m0fnu, torch.int8
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
SIZES = [9, 0, 70, 16, 1, 33]
FP8_NOISE = 4e-4 if ON_HOPPER else 2e-5  # the tensor cores truncate within each 128 terms


class Coded(NamedTuple):
    """`[.., lines, k]`."""

    codes: torch.Tensor
    values: torch.Tensor  # float64
    coding: Coding = Coding()
    scales: tuple = ()


def column_major(tensor):
    padded = tensor.new_zeros(*tensor.shape[:-2], tensor.shape[-1], -(-tensor.shape[-2] // 16) * 16)
    return padded.mT[..., : tensor.shape[-2], :].copy_(tensor)


def woven(nibbles):
    nibbles = F.pad(nibbles, (0, -nibbles.shape[-1] % 32), value=7)
    order = [8 * (n % 4) + 2 * word + n // 4 for word in range(4) for n in range(8)]
    ordered = nibbles.unflatten(-1, (-1, 32))[..., order].flatten(-2)
    return (ordered[..., ::2] + 16 * ordered[..., 1::2]).to(torch.uint8)


def coded(machine, shape, element, block=None, scale=F32, zero=None, rounded=None):
    if element in ("int4", "e2m1"):
        nibbles = torch.randint(16, shape)
        codes, values = woven(nibbles), E2M1[nibbles] if element == "e2m1" else nibbles.double() - 8
    else:
        codes = torch.randint(-128, 128, shape, dtype=INT8) if element == INT8 else torch.randn(shape).to(element)
        values = codes.double()
    scales = []
    if block:
        blocks = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))

        def spread(t):
            t = t.double().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            return t[..., : shape[-2], : shape[-1]]

        scales.append(torch.rand(blocks).mul(12).sub(9).exp2().to(scale))
        if zero == "int":
            is_packed = element == "int4"
            scales.append(torch.randint(16, blocks).byte() if is_packed else torch.randint(-128, 128, blocks).char())
            values = values + 8 * is_packed - spread(scales[1])
        values = values * spread(scales[0])
        if zero == "float":
            scales.append(torch.randn(blocks).to(scale))
            values = values + spread(scales[1])
    coding = Coding(element if isinstance(element, str) else None, block, zero is not None)
    values = values if rounded is None else values.float().to(rounded).double()
    on_device = tuple(column_major(t.to(machine.device)) for t in scales)
    return Coded(codes.to(machine.device), values.to(machine.device), coding, on_device)


def dense(machine, *shape, dtype=BF16):
    return Coded(x := machine.randn(*shape, dtype=dtype), x.double())


def work_of(config, a, b, *grouping, epilogue=None, args=(), **settings):
    device, rows = a.codes.device, len(grouping[1] if len(grouping) > 1 else a.codes)
    dtype = torch.int32 if a.codes.dtype == INT8 else F32
    found = trace(epilogue, args, args, (rows, b.codes.shape[-2]), dtype, device)
    chosen = Settings("hopper", tuple(config.items()), codings=(a.coding, b.coding), **settings)
    operands = (a.codes, b.codes.mT, *grouping, *a.scales, *b.scales)
    return Work(found.program, operands, found.inputs, device, chosen, numbers=found.numbers)


def run(*args, **options):
    work = work_of(*args, **options)
    prepared = prepare(work, _target.of_device(work.device))
    assert not prepared.plan.unfused
    for binary in (kernel.binary for kernel in prepared.choice.kernels if kernel.binary):
        assert (binary.spill_bytes, binary.stack_bytes, binary.notes) == (0, 0, ())
    return _run.runner_of(work, prepared)(work.operands, work.inputs, work.numbers)


def tile(block_m, block_n, block_k=128, **others):
    return {"block_m": block_m, "block_n": block_n, "block_k": block_k, "split_k": 1, "cluster_n": 1, **others}


def by_groups(a, b, sizes):
    parts = a[: sum(sizes)].split(sizes)
    return F.pad(torch.cat([x @ w.T for x, w in zip(parts, b, strict=True)]), (0, 0, 0, len(a) - sum(sizes)))


WEIGHTS = {
    "int4": (BF16, "int4", (1, 128), BF16, "int"),
    "int4 fp16": (F16, "int4", (1, 32), F16, None),
    "int4 float zeros": (BF16, "int4", (1, 64), BF16, "float"),
    "int4 other scales": (BF16, "int4", (1, 192), F16, "float"),
    "int4 whole rows": (F16, "int4", (1, 328), F32, "int"),
    "int4 unscaled": (BF16, "int4"),
    "nvfp4": (BF16, "e2m1", (1, 16), E4M3),
    "nvfp4 fp16": (F16, "e2m1", (1, 16), E4M3),
    "mxfp4": (BF16, "e2m1", (1, 32), E8M0),
    "mxfp4 fp16": (F16, "e2m1", (1, 32), E8M0),
    "int8": (BF16, INT8),
    "int8 zeros": (F16, INT8, (1, 64), F16, "int"),
    "fp8": (BF16, E4M3),
    "fp8 blocks": (BF16, E4M3, (128, 128), F32),
    "mxfp8": (BF16, E4M3, (1, 32), E8M0),
    "e5m2": (F16, E5M2),
}
EMULATED = ("int4 fp16", "int4 float zeros", "mxfp4", "int8 zeros", "fp8 blocks", "e5m2")


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thorough(name=[name for name in WEIGHTS if name not in EMULATED])
def test_each_decoded_value_is_rounded_once(hopper, values_only, name):
    dtype, *kind = WEIGHTS[name]
    a, b = dense(hopper, 5, 328, dtype=dtype), coded(hopper, (136, 328), *kind, rounded=dtype)

    (got,) = run({"block_m": 16, "block_n": 128, "split_k": 1}, a, b)

    assert_close(got, a.values @ b.values.T)


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (40, tile(32, 256, 256)),
        (50, tile(48, 128, 64, split_k=3)),
        (20, tile(16, 128, 256, split_k=2)),
        (100, tile(96, 256, cluster_n=2)),
        (200, tile(192, 128, 64)),
        (270, tile(256, 128, 64, cluster_n=2)),
    ],
)
@pytest.mark.thorough(rows=[40, 20, 100, 200, 270])
def test_a_swapped_tile_reaches_the_epilogue_the_right_way_round(hopper, rows, config):
    a, b = dense(hopper, rows, 300), coded(hopper, (288, 300), "e2m1", (1, 16), E4M3)
    residual = hopper.randn(rows, 144)

    def epilogue(acc, residual):
        total = swiglu(acc / 64) + residual
        return total, total.sum(0)

    got = run(config, a, b, epilogue=epilogue, args=(residual,))

    for mine, right in zip(got, epilogue(a.values @ b.values.T, residual.double()), strict=True):
        assert_close(mine, right)


@pytest.mark.parametrize("kind", [("e2m1", (1, 16), E4M3), ("e2m1", (1, 32), E8M0), ("int4", (1, 32), BF16)])
@pytest.mark.thorough(kind=[("e2m1", (1, 16), E4M3), ("int4", (1, 32), BF16)])
def test_a_scale_that_is_not_a_number_spoils_its_own_column_only(hopper, values_only, kind):
    a, b = dense(hopper, 3, 96), coded(hopper, (24, 96), *kind, rounded=BF16)
    b.scales[0].view(torch.int8 if kind[2].itemsize == 1 else torch.int16)[5, 1] = -1

    (got,) = run({"block_m": 16, "block_n": 128, "split_k": 1}, a, b)

    assert (~got.isfinite()).nonzero().tolist() == [[row, 5] for row in range(3)]


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.thorough(gathers=[False])
def test_experts_are_decoded_with_their_own_scales(hopper, gathers):
    rows = sum(SIZES) + 20
    a, b = dense(hopper, rows, 264), coded(hopper, (len(SIZES), 136, 264), "int4", (1, 128), BF16, "int", BF16)
    grouping = [torch.tensor(SIZES).cumsum(0), torch.randint(rows, (rows,)).int()][: 1 + gathers]

    (got,) = run(tile(48, 128), a, b, *(t.to(hopper.device) for t in grouping))

    assert_close(got, by_groups(a.values[grouping[1]] if gathers else a.values, b.values, SIZES))


SHORTENED = [tile(m, n, 64) for m, n in ((64, 128), (96, 256), (128, 128), (128, 256), (192, 128), (256, 128))]


@pytest.mark.parametrize("config", SHORTENED, ids=lambda config: "{block_m}x{block_n}".format(**config))
@pytest.mark.thorough(config=SHORTENED[2:])
def test_a_short_tile_multiplies_each_of_its_rows(hopper, config, tmp_path):
    sizes = [edge + past for edge in range(16, config["block_m"] + 1, 16) for past in (0, 1)]
    a, b = dense(hopper, sum(sizes), 128), coded(hopper, (len(sizes), 40, 128), "e2m1", (1, 16), E4M3, rounded=BF16)
    offsets = torch.tensor(sizes).cumsum(0).to(hopper.device)

    (got,) = run(config, a, b, offsets)

    assert_close(got, by_groups(a.values, b.values, sizes))
    (kernel,) = prepare(work_of(config, a, b, offsets), _target.of_device(hopper.device)).choice.kernels
    code = disassembled(kernel.binary.cubin, tmp_path)
    assert len(set(re.findall(r"HGMMA\.64x(\d+)", code))) > 1 and not early_writes(code)


@pytest.mark.parametrize("config", [tile(64, 48, split_k=2), tile(192, 128, pingpong=True, cluster_n=2)])
@pytest.mark.thorough(config=[tile(192, 128, pingpong=True, cluster_n=2)])
def test_int8_sums_exactly(hopper, config):
    a, b = coded(hopper, (70, 1201), INT8), coded(hopper, (130, 1201), INT8)
    a.codes[0], a.values[0], b.codes[0], b.values[0] = 127, 127, 127, 127  # fp32 cannot hold this sum

    (got,) = run(config, a, b)

    assert got.dtype == torch.int32 and torch.equal(got.double(), a.values @ b.values.T)


@pytest.mark.parametrize(
    ("left", "right", "config"),
    [
        ((E5M2,), (E4M3,), tile(64, 32, split_k=2)),
        ((E4M3, (1, 128)), (E4M3, (128, 128)), tile(256, 128, cluster_m=2)),
        ((E4M3, (128, 128)), (E5M2,), tile(128, 96, cluster_n=2)),
        ((E4M3,), (E4M3, (128, 128)), tile(128, 256)),
    ],
)
@pytest.mark.thorough(left=[(E5M2,), (E4M3, (128, 128)), (E4M3,)])
def test_fp8_is_promoted_with_its_block_scales(hopper, left, right, config):
    a, b = coded(hopper, (270, 400), *left), coded(hopper, (320, 400), *right)

    def epilogue(acc):
        return acc[:, :160] - 2 * acc[:, 160:]

    (got,) = run(config, a, b, epilogue=epilogue)

    assert_close(got, epilogue(a.values @ b.values.T), FP8_NOISE)


def test_gathered_fp8_rows_bring_their_scales(hopper, values_only):
    a, b = coded(hopper, (50, 272), E4M3, (1, 128)), coded(hopper, (len(SIZES), 136, 272), E4M3, (128, 128))
    offsets, sources = torch.tensor(SIZES).cumsum(0), torch.randint(50, (sum(SIZES) + 20,)).int()

    (got,) = run(tile(128, 64), a, b, offsets.to(hopper.device), sources.to(hopper.device))

    assert_close(got, by_groups(a.values[sources], b.values, SIZES), FP8_NOISE)


def test_promotion_keeps_a_long_sum_that_fast_math_loses(gpu):
    a, b = (Coded(x := torch.rand(256, 16384, device=gpu.device).to(E4M3), x.double()) for _ in range(2))
    want = a.values @ b.values.T

    promoted, fast = (
        (run({"split_k": 1}, a, b, fast_math=is_fast)[0] / want - 1).abs().max() for is_fast in (False, True)
    )

    assert promoted < 1e-3 and 0.01 < fast < 0.5  # an H100 loses a quarter


def test_the_members_of_a_list_share_one_decoding_launch(hopper):
    pairs = [
        (dense(hopper, m, k), coded(hopper, (n, k), "e2m1", (1, 16), E4M3))
        for m, n, k in ((90, 144, 256), (7, 256, 96))
    ]
    work = Work.of_list([work_of(tile(96, 128), *pair) for pair in pairs])

    (kernel,) = prepare(work, _target.of_device(work.device)).choice.kernels

    assert kernel.source.members == (0, 1) and nvrtc.build(kernel.source.text).notes == ()


def test_a_list_deals_its_tallest_tiles_first_whatever_their_members(hopper, values_only):
    pairs = [(dense(hopper, m, 128), coded(hopper, (256, 128), "e2m1", (1, 16), E4M3)) for m in (280, 70, 128, 190)]
    work = Work.of_list([work_of(tile(128, 128), *pair) for pair in pairs])

    (kernel,) = prepare(work, _target.of_device(work.device)).choice.kernels

    runs = [(kernel.source.members[member], run.first, run.jobs) for member, run in kernel.source.arguments.runs]
    assert set(runs[:3]) == {(0, 0, 4), (2, 0, 2), (3, 0, 2)}
    assert runs[3:] == [(1, 0, 2), (3, 2, 2), (0, 4, 2)]  # of 70, 62 and 24 rows


@pytest.mark.parametrize("config", [tile(192, 128, 64), tile(128, 256, 64)])
@pytest.mark.thorough(config=[tile(128, 256, 64)])
def test_a_list_with_zero_points_spills_nothing(hopper, config, monkeypatch):
    monkeypatch.delenv("GEMMSMITH_WATCHDOG")  # it changes what the copying warps keep in registers
    pairs = [(dense(hopper, m, 256), coded(hopper, (256, 256), *WEIGHTS["int4"][1:])) for m in range(40, 300, 60)]
    work = Work.of_list([work_of(config, *pair) for pair in pairs])

    choice = prepare(work, _target.of_device(work.device)).choice

    assert not choice.spilled and choice.kernels[0].binary.spill_bytes == 0


@pytest.mark.parametrize(
    ("kind", "epilogue", "cause"),
    [
        (("int4", (1, 96), BF16), None, "blocks of 96 terms"),
        (("int4", (2, 32), BF16), None, "column-major"),
        (("int4", (1, 32), BF16), swiglu, "lie 72 apart"),
        ((INT8,), lambda acc: acc[:, :48] * acc[:, 48:96] * acc[:, 96:], "multiple of 48"),
    ],
)
def test_what_the_kernels_cannot_read_is_named(hopper, kind, epilogue, cause):
    work = work_of({}, dense(hopper, 4, 384), coded(hopper, (144, 384), *kind), epilogue=epilogue)

    with pytest.raises(NoDirectPath, match=cause):
        prepare(work, _target.of_device(work.device))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *itertools.product(["int4", "nvfp4", "mxfp4"], [tile(16, 256, 256), tile(64, 128), tile(192, 128, 64)]),
        *itertools.product(["fp8 blocks"], [tile(16, 256), tile(192, 128, 64)]),
        *itertools.product(["int4", "nvfp4", "mxfp4", "fp8 blocks"], [tile(128, 128)]),
    ],
)
@pytest.mark.thorough(name=["int4", "mxfp4", "fp8 blocks"])
def test_no_decoded_register_is_written_while_a_product_reads_it(hopper, name, config, tmp_path):
    dtype, *kind = WEIGHTS[name]
    work = work_of(config, dense(hopper, 200, 512, dtype=dtype), coded(hopper, (256, 512), *kind))

    (kernel,) = prepare(work, _target.of_device(work.device)).choice.kernels

    code = disassembled(kernel.binary.cubin, tmp_path)
    assert re.search(r"HGMMA\S* R\d+, R\d+,", code) and not early_writes(code)
