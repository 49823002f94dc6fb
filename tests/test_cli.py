import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import lab
from lab.cli import commands as cli

JOB_FILE = """
import numpy as np, lab
kernel = lab.Kernel("kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }")
def make(n=100):
    return lab.Job(kernel, n, [np.arange(n, dtype=np.int32)])
"""


@pytest.fixture
def splitlab(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["splitlab", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        code, (out, err) = ended.value.code, capsys.readouterr()
        is_message = isinstance(code, str)  # which Python prints, and then exits with 1
        return SimpleNamespace(returncode=is_message or code, stdout=out, stderr=err + str(code))

    return run


def test_devices(splitlab):
    lines = splitlab("devices").stdout.splitlines()
    assert lines[0].startswith(f"0  {lab.devices()[0].name} (")
    assert "0: works" in lines
    assert max(map(len, lines)) <= 100


def test_the_main_job(splitlab, tmp_path):
    trace, plot = tmp_path / "t.json", tmp_path / "g.png"
    flags = ["--devices", "cpu/2", "--share", 0.25, "--check", "--trace", trace, "--plot", plot]
    result = splitlab("run", "vector_add", "--n", "1Mi", *flags)
    assert result.returncode == 0
    assert "Verified" in result.stdout
    assert lab.load(trace).chunks["size"].tolist() == [2**18, 3 * 2**18]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_what_make_run_shows_is_two_devices_at_work_and_what_the_second_gained(splitlab, tmp_path):
    makefile = (Path(__file__).parents[1] / "Makefile").read_text()
    words = re.search(r"-m lab (run .*) \$\(ARGS\)", makefile)[1].split()
    result = splitlab(*words, "--n", "1Mi", "--devices", "cpu/2", "--trace", tmp_path / "t.json")
    assert set(lab.load(tmp_path / "t.json").chunks.device) == {0, 1}
    assert re.search(r"Together is .*cpu\.\d alone", result.stdout)
    assert "on cpu.0 + cpu.1." in result.stdout.splitlines()[-1]


def test_a_device_without_work_gets_no_lane(splitlab):
    result = splitlab("run", "--n", "1k", "--devices", "cpu/2", "--share", 1)
    assert "cpu.1 took no part" in result.stdout


@pytest.mark.parametrize(
    ("ending", "flags", "n"), [("job = make()", [], 100), ("job = make", ["--n", "1k"], 1000)]
)
def test_a_file_that_defines_a_job(splitlab, tmp_path, ending, flags, n):
    path = tmp_path / "my job.py"
    path.write_text(JOB_FILE + ending, encoding="utf-8-sig", newline="\r\n")
    result = splitlab("run", path, "--check", "--trace", tmp_path / "t.json", *flags)
    assert "twice matches the unsplit launch" in result.stdout
    assert lab.load(tmp_path / "t.json").chunks["size"].sum() == n


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nothing"], "vector_add"),
        (["--n", "lots"], "4Mi"),
        (["--share", "30"], "0.3 for 30%"),
        (["--share", "half"], "like 0.3"),
        (["--devices", "tpu"], "This machine has"),
        (["--trace", "no/t.json"], "no folder"),
        (["empty.py"], "must define `job`"),
        (["wrong.py", "--check"], "differs from its reference"),
    ],
)
def test_a_refusal_is_a_message_and_a_failing_status(splitlab, tmp_path, args, message):
    (tmp_path / "empty.py").touch()
    wrong = "job = lab.Job(kernel, 9, make(9).args, reference=lambda x: x.fill(1))"
    (tmp_path / "wrong.py").write_text(JOB_FILE + wrong)
    result = splitlab("run", *args)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_command_starts_without_pandas():
    script = "import sys, lab.cli.commands; sys.exit('pandas' in sys.modules)"
    assert not subprocess.run([sys.executable, "-c", script]).returncode
