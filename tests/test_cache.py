"""The disk cache and the compiler in front of it, under many writers, damage and folders that refuse writes."""

import errno
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fresh
import pytest

from gemmsmith import _cache
from gemmsmith._backends.hopper import nvrtc

needs_nvrtc = pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")

KERNEL = 'extern "C" __global__ void twice(float* x) {\n  x[threadIdx.x] *= 2;\n}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "not" / "yet"))
    nvrtc._built.cache_clear()
    return tmp_path / "not" / "yet"


def never():
    raise AssertionError("this entry should have come from the cache")


def python(code, **env):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("value", [b"", b"\0\n\xff"])
def test_a_value_is_made_once(value):
    assert _cache.fetch("../any key/at all", lambda: value) == value
    assert _cache.fetch("../any key/at all", never) == value
    assert _cache.fetch("another", lambda: b"other") == b"other"


def test_the_folder_follows_the_environment(folder, monkeypatch):
    assert _cache.folder() == folder
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert _cache.folder() == Path("/xdg/gemmsmith")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "/someone")
    assert _cache.folder() == Path("/someone/.cache/gemmsmith")


def test_an_entry_cut_short_or_changed_anywhere_is_rebuilt():
    _cache.fetch("key", lambda: b"value")
    (path,) = _cache.entries()
    sound = path.read_bytes()
    cut = [sound[:i] for i in range(len(sound))]
    flipped = [sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in range(len(sound))]

    for damaged in (*cut, *flipped, sound + b"\0"):
        path.write_bytes(damaged)
        assert _cache.fetch("key", lambda: b"value") == b"value"
        assert path.read_bytes() == sound


def test_one_entry_copied_over_another_is_not_believed():
    _cache.fetch("a", lambda: b"A")
    _cache.fetch("b", lambda: b"B")
    shutil.copy(*_cache.entries())

    assert (_cache.fetch("a", lambda: b"A"), _cache.fetch("b", lambda: b"B")) == (b"A", b"B")


def test_writers_that_miss_together_leave_one_whole_entry(folder):
    values = [bytes([writer]) * (1 << 20 | writer) for writer in range(8)]
    all_missed = threading.Barrier(len(values), timeout=60)

    def write(value):
        return _cache.fetch("key", lambda: (all_missed.wait(), value)[1])

    with ThreadPoolExecutor(len(values)) as pool:
        assert list(pool.map(write, values)) == values
    assert _cache.fetch("key", never) in values
    assert len(list(folder.iterdir())) == 1


def test_a_failure_is_not_cached():
    with pytest.raises(ZeroDivisionError):
        _cache.fetch("key", lambda: 1 / 0)
    assert _cache.fetch("key", lambda: b"value") == b"value"


def test_a_folder_that_cannot_be_made_costs_one_warning(folder):
    folder.parent.write_text("a file where a folder should be, which stops even root")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [_cache.fetch(key, key.encode) for key in "abc"] == [b"a", b"b", b"c"]

    (warning,) = caught
    assert str(folder) in str(warning.message) and "GEMMSMITH_CACHE_DIR" in str(warning.message)


def test_a_full_disk_costs_a_warning_and_leaves_nothing_behind(folder, monkeypatch):
    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill)

    with pytest.warns(RuntimeWarning, match="No space left"):
        assert _cache.fetch("key", lambda: b"value") == b"value"
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_entries_are_as_shared_as_the_umask_allows(umask, mode):
    before = os.umask(umask)
    try:
        _cache.fetch("key", lambda: b"value")
    finally:
        os.umask(before)

    assert [stat.S_IMODE(path.stat().st_mode) for path in _cache.entries()] == [mode]


@needs_nvrtc
def test_a_cached_kernel_equals_a_fresh_one(monkeypatch):
    fresh = nvrtc.build(KERNEL)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: never())

    assert nvrtc.build(KERNEL) is fresh
    nvrtc._built.cache_clear()
    assert nvrtc.build(KERNEL) == fresh
    assert fresh.cubin.startswith(b"\x7fELF") and fresh.registers > 0
    assert (fresh.spill_bytes, fresh.stack_bytes, fresh.notes) == (0, 0, ())


@needs_nvrtc
def test_code_and_compiler_make_a_new_kernel_but_comment_lines_do_not(monkeypatch):
    first = nvrtc.build(KERNEL)
    # Left in, the backslash would carry the comment on over the next line.
    assert nvrtc.build("// modèle.py:3\n" + KERNEL.replace("  x[", "  // y = acc + \\\n  x[") + "// end") == first
    assert len(_cache.entries()) == 1

    assert nvrtc.build(KERNEL.replace("2", "3")).cubin != first.cubin
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor - 1))
    nvrtc.build(KERNEL)
    assert len(_cache.entries()) == 3


@needs_nvrtc
def test_spills_and_notes_are_reported():
    binary = nvrtc.build(r"""
extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* x) {
  float live[96];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) live[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) x[i] = live[95 - i];
}
extern "C" __global__ void unbounded() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
""")

    assert binary.registers == 64  # 65536 shared among 1024 threads
    assert binary.spill_bytes >= 4 * (96 - 64) and binary.stack_bytes >= 4 * (96 - 64)
    assert ["setmaxnreg" in note for note in binary.notes] == [True]


@needs_nvrtc
def test_a_failed_compile_shows_the_log():
    with pytest.raises(RuntimeError, match='identifier "y" is undefined'):
        nvrtc.build(KERNEL.replace("2", "y"))
    assert _cache.entries() == []


def test_a_missing_compiler_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "version", nvrtc.version.__wrapped__)

    assert nvrtc.version() is None
    with pytest.raises(RuntimeError, match=r"pip install .*nvidia-cuda-nvrtc"):
        nvrtc.build(KERNEL)


@needs_nvrtc
def test_eight_processes_compile_into_one_empty_folder(folder):
    printed = fresh.run(f"""
import hashlib, multiprocessing
from gemmsmith._backends.hopper import nvrtc

fork = multiprocessing.get_context("fork")
start = fork.Barrier(8)

def build(_):
    start.wait(60)
    return hashlib.sha256(repr(nvrtc.build({KERNEL!r})).encode()).hexdigest()

with fork.Pool(8) as pool:
    print(*pool.map(build, range(8), chunksize=1))
""")

    assert len(list(folder.iterdir())) == 1
    assert printed.split() == [hashlib.sha256(repr(nvrtc.build(KERNEL)).encode()).hexdigest()] * 8


@needs_nvrtc
@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler")
def test_compiling_does_not_initialise_cuda(tmp_path):
    driver = 'int puts(const char*); int cuInit(unsigned flags) { puts("cuInit"); return 100; }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=driver, text=True)
    assert (tmp_path / "libcuda.so.1").exists()

    done = python(
        f"from gemmsmith._backends.hopper import nvrtc; nvrtc.build({KERNEL!r}); print('built')",
        LD_LIBRARY_PATH=os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])),
    )

    assert done.stdout.split() == ["built"], done.stderr
