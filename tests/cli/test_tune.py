"""`device-sdk tune`, with shell scripts as the training commands."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support import ROOT

from device_sdk import cli

ONE = ("--devices", "1", "--batch", "1", "--recompute", "no")
#: Its arguments are the data degree and the micro-batch. The first step is slow.
TRAIN = """
echo "$1 $2" >> ran
[ "$2" -gt 2 ] && { echo "RuntimeError: CUDA out of memory" >&2; exit 1; }
echo "step_time 100"; echo "step time: $((12 / $1 / $2)).5e-1 s"; echo "peak_memory=$(($2 << 20))"
"""
TRAINING = ("--devices", "2", "--batch", "16", "--layers", "1", "--recompute", "no")
TRAINING += ("sh", "-c", TRAIN, "sh", "{data}", "{micro_batch}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tune(*arguments, status=0):
    done = CliRunner().invoke(cli.main, ["tune", *arguments], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def record(folder):
    return json.loads((folder / "tuning/trials.json").read_text())


def test_it_reports_a_table_and_the_best_and_resumes(folder):
    assert "8 of 9 layouts are untried" in tune("--max-trials", "1", *TRAINING)
    rows = [" ".join(line.split()) for line in tune(*TRAINING).splitlines()]
    ran = ["2 1", "2 2", "2 4", "1 1", "1 2", "1 4"]
    assert (folder / "ran").read_text().splitlines() == ran
    header = rows.index("data tensor pipeline micro-batch recompute metric peak memory")
    assert rows[header + 1] == "2 1 1 2 no 0.35 2.0 MiB ok"
    assert "2 1 1 4 no out of memory" in rows
    assert "2 1 1 8 no pruned: a micro-batch of 4 ran out of memory" in rows
    assert "The best is data2-tensor1-pipeline1-micro2:" in rows
    assert rows[-1].endswith("sh 2 2")

    assert "best is data2-tensor1-pipeline1-micro1" in tune("--memory-limit", "1.5M", *TRAINING)
    tune("--exhaustive", *TRAINING)
    assert (folder / "ran").read_text().splitlines() == [*ran, "2 8", "1 8", "1 16"]
    assert record(folder)["best"]["micro_batch"] == 2


def test_a_stored_record_still_resumes(folder):
    (folder / "tuning").mkdir()
    shutil.copy(ROOT / "tests/formats/v1/trials.json", folder / "tuning")
    output = tune("--devices", "1", "--batch", "2", "--recompute", "no", "false", "{micro_batch}")
    assert "The best is data1-tensor1-pipeline1-micro1:\n  false 1" in output


def test_a_command_gets_its_values_as_text_and_may_write_logs_of_its_own(folder):
    script = """
printf '%s\\n' "$1" "$DEVICE_SDK_TUNE_ACCUMULATION" > given
echo "7 tokens/s" > "$2/workerlog.1"; echo "9 tokens/s"; echo "1 tokens/s" > "$2/weights"
"""
    options = ("--devices", "1", "--batch", "6", "--micro-batch", "2", "--recompute", "yes")
    word = '$(false) {"a": {recompute}} {other}; {batch}'
    tune(
        *options,
        "--maximize",
        "--metric",
        r"(\d+) tokens/s",
        "sh",
        "-c",
        script,
        "sh",
        word,
        "{folder}",
    )
    assert (folder / "given").read_text() == '$(false) {"a": 1} {other}; 6\n3\n'
    assert record(folder)["trials"][0]["metric"] == 7


@pytest.mark.parametrize(
    ("command", "note"),
    [
        (["true"], "failed: no line of its logs matches"),
        (["echo", "step_time 1,234.5"], "not a plain number in 'step_time 1,234.5'"),
        (["echo", "step_time -1"], "not a plain number"),
        (["no such program"], "failed: status 127; cannot run no such program"),
        (["sh", "-c", "echo step_time 1; echo KeyError: 7; exit 3"], "status 3; KeyError: 7"),
        (["sh", "-c", "kill -9 $$"], "failed: status 137"),
        (["sh", "-c", "echo MemoryError; exec sleep 60"], "out of memory"),
    ],
)
def test_a_failure_is_explained(command, note):
    assert note in tune(*ONE, "--timeout", "1", *command, status=1)


def test_a_broken_command_is_not_run_for_every_layout_and_can_be_retried(folder):
    given = ("--devices", "1", "--batch", "8", "sh", "-c", "cat figure")
    assert "5 of 8 layouts are untried. Every trial has failed" in tune(*given, status=1)
    (folder / "figure").write_text("step_time 1")
    tune("--retry", *given)
    assert {each["status"] for each in record(folder)["trials"]} == {"ok"}


#: It leaves a daemon in a session of its own. That holds the pipe open for as long as it lives.
DAEMON = "(setsid sh -c '{}; echo > pipe; exec sleep 60' > pipe &); exec sleep 60"


@pytest.fixture
def pipe(folder):
    os.mkfifo(folder / "pipe")
    handle = os.open(folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    yield handle
    os.close(handle)


def next_from(pipe):
    assert select.select([pipe], [], [], 30)[0]
    return os.read(pipe, 9)


def test_a_trial_that_hangs_is_ended_with_its_orphans_and_nothing_else(pipe):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        output = tune(*ONE, "--timeout", "1", "sh", "-c", DAEMON.format('trap "" TERM'), status=1)
        assert bystander.poll() is None
        bystander.kill()
    assert "timed out: after 1 s" in output
    assert (os.read(pipe, 9), os.read(pipe, 9)) == (b"\n", b"")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_trial_ends_with_its_tuner_which_has_the_folder_to_itself(sent, status, pipe, folder):
    given = (*ONE, "sh", "-c", DAEMON.format(":"))
    with subprocess.Popen([sys.executable, "-m", "device_sdk", "tune", *given]) as tuner:
        assert next_from(pipe) == b"\n"
        assert "another tuner is using" in tune(*given, status=2)
        tuner.send_signal(sent)
    assert (tuner.returncode, next_from(pipe), record(folder)["trials"]) == (status, b"", [])


def test_bad_input_is_named_and_nothing_is_lost(folder):
    tune(*ONE, "echo", "step_time 1")
    before = (folder / "tuning/trials.json").read_text()
    for text, arguments in {
        "with another command": (*ONE, "true"),
        "has other files in it": (*ONE, "--output-dir", ".", "true"),
        "no layout to try": (*ONE, "--tensor", "2", "true"),
        "needs one group": (*ONE, "--metric", "time", "true"),
        "the metric is wrong": (*ONE, "--metric", "(", "true"),
        "not a size": (*ONE, "--memory-limit", "much", "true"),
        "not a valid integer": (*ONE, "--data", "1,x", "true"),
        "needs --memory-limit": (*ONE, "--state", "1G", "true"),
    }.items():
        assert text in tune(*arguments, status=2)
    assert (folder / "tuning/trials.json").read_text() == before
    for text, changed in (
        ("is damaged", before[:-20]),
        ("is damaged", before.replace('"metric": 1.0', '"metric": null')),
        ("upgrade", before.replace('"version": 1', '"version": 2')),
    ):
        (folder / "tuning/trials.json").write_text(changed)
        assert text in tune(*ONE, "echo", "step_time 1", status=2)
