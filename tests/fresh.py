"""Runs a script in a process of its own, forked from one that has imported PyTorch and nothing of ours.

That spares each script the seconds of the import. A test of how Python or a library is loaded needs `subprocess`.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["torch"])


def _main(argv, path, environment, folder):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), number)
    sys.argv[:], sys.path[:] = argv, path
    runpy.run_path(argv[0], run_name="__main__")


def run(script, *args, first_on_path=()):
    """What a script prints, in an empty folder. It is a path or the text itself, and must succeed."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(script, str):
            text, script = script, Path(folder, "script.py")
            script.write_text(text, encoding="utf-8")
        path = [*map(str, first_on_path), *(entry for entry in sys.path if Path(entry) != Path(__file__).parent)]
        process = _server.Process(target=_main, args=([str(script), *args], path, dict(os.environ), folder))
        process.start()
        try:
            process.join()
        finally:
            process.kill()  # if the test ran out of time
        out, err = (Path(folder, name).read_text(encoding="utf-8") for name in ("out", "err"))
    assert process.exitcode == 0, out + err
    return out
