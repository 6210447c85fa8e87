"""The tests, each benchmark beside its peer, and the main jobs, on a GPU in under eight minutes.

python experiments/gpu_check.py [PART ...] [--out runs/gpu-check]

While the tests run, all the benchmarks compile and warm up. Then each has the GPU to itself in turn, and the
jobs run on the CPU meanwhile. The folder gets `tables.md`, `tests.log` and `benchmarks.log`, which are kept
up to date, so little is lost to a time limit. The limits suit a machine with 16 cores.
"""

import argparse
import io
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import job_speed
import torch
from filelock import FileLock
from timing import LOCK, READY, data_folder

ROOT = Path(__file__).parents[1]
PREPARING_SECONDS, ALL_SECONDS = 260, 465
COMPILING_SECONDS = 200  # for KLay
GRACE_SECONDS = 5  # for a part that is stopped to say what it has found
#: In the order of their turns, with the most seconds for each.
TURNS = {"loss": 110, "jobs": 70, "hclt": 45, "sequences": 30, "queries": 60}
CPU_JOBS = (["terrain"], ["grid", "eisen_FUN", "eisen_GO"])  # about as long as each other
CPU_THREADS = 2


class Part:
    """A process with a temporary folder of its own. Holding the lock there keeps it from timing."""

    def __init__(self, name, words, scratch, threads=1):
        self.name, self.words, self.verdict = name, words, "unfinished"
        self._folder = scratch / name
        self._folder.mkdir()
        self._lock = FileLock(self._folder / LOCK)
        self._lock.acquire()
        variables = os.environ | {"TMPDIR": str(self._folder), "OMP_NUM_THREADS": str(threads)}
        with open(self._folder / "out", "wb") as out, open(self._folder / "errors", "wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *words],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                cwd=ROOT,
                env=variables,
                start_new_session=True,
            )
        self._start = time.monotonic()

    def read(self, stream):
        return (self._folder / stream).read_text(errors="replace")

    def has_ended(self):
        status = self._process.poll()
        if status is not None and self.verdict == "unfinished":
            outcome = "FAILED" if status or "| failed |" in self.read("out") else "passed"
            self.verdict = f"{outcome} after {time.monotonic() - self._start:.0f} s"
        return status is not None

    def is_ready(self):
        return self.has_ended() or READY in self.read("errors")

    def begin_turn(self):
        self._start = time.monotonic()
        self._lock.release()

    def stop(self):
        """With all that it has started."""
        with suppress(ProcessLookupError):
            if not self.has_ended():
                self.verdict = f"STOPPED after {time.monotonic() - self._start:.0f} s"
                os.killpg(self._process.pid, signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(GRACE_SECONDS)
            os.killpg(self._process.pid, signal.SIGKILL)


class Check:
    def __init__(self, options, scratch):
        self.options, self.runs, self.start = options, scratch / "runs", time.monotonic()
        commands = self._commands()
        self.parts = {name: Part(name, commands[name], scratch) for name in commands if name in options.parts}
        self.on_cpu = []
        if "jobs" in self.parts and options.device == "cuda":
            self.on_cpu = [
                Part(f"jobs-cpu-{number}", [*commands["jobs"], *jobs, "--device=cpu"], scratch, CPU_THREADS)
                for number, jobs in enumerate(CPU_JOBS, 1)
            ]

    def _commands(self):
        device, workers = f"--device={self.options.device}", max(os.cpu_count() * 3 // 4, 1)
        batches = ["--batches", "1", "32", "1024", "16384"]
        compiling = f"--compile-seconds={COMPILING_SECONDS * self.options.patience}"
        commands = {
            "tests": ["-m", "pytest", "-q", "-rfEs", f"-n={workers}", "--dist=worksteal", "--durations=15"],
            "loss": ["experiments/loss_speed.py", device, compiling, *batches],
            "jobs": ["experiments/job_speed.py", device, f"--out={self.runs}"],
            "hclt": ["experiments/hclt_speed.py", device],
            "sequences": ["experiments/sequence_speed.py", device],
            "queries": ["experiments/query_speed.py", "queries", *batches],
        }
        return {name: words + shlex.split(getattr(self.options, name)) for name, words in commands.items()}

    @property
    def everything(self):
        return [*self.parts.values(), *self.on_cpu]

    def run(self):
        if tests := self.parts.get("tests"):
            self._wait(tests.has_ended, PREPARING_SECONDS)
            tests.stop()
        self._wait(lambda: all(part.is_ready() for part in self.everything), PREPARING_SECONDS)
        for part in self.on_cpu:
            part.begin_turn()
        for part in filter(None, map(self.parts.get, TURNS)):
            part.begin_turn()
            self._wait(part.has_ended, self._seconds() / self.options.patience + TURNS[part.name])
            part.stop()
        self._wait(lambda: all(part.has_ended() for part in self.on_cpu), ALL_SECONDS)

    def _seconds(self):
        return time.monotonic() - self.start

    def _wait(self, is_done, until):
        """At most until so many seconds after the start."""
        while not is_done() and self._seconds() < min(until, ALL_SECONDS) * self.options.patience:
            time.sleep(0.5)
            self.write()

    def write(self):
        """Returns whether all is well."""
        ended = [part for part in self.everything if part.has_ended()]
        is_well = sum(part.verdict.startswith("passed") for part in ended) == len(self.everything)
        page, out = io.StringIO(), self.options.out
        with redirect_stdout(page):
            for name, part in self.parts.items():
                print(f"## {name}\n\n`python {shlex.join(part.words)}`\n")
                if name == "tests":
                    (out / "tests.log").write_text(part.read("out") + part.read("errors"))
                    print(*part.read("out").splitlines()[-1:])
                elif name == "jobs" and self.on_cpu:
                    print(*part.read("out").splitlines()[:1], f"; on the CPU, {CPU_THREADS} threads", sep="")
                    is_well &= job_speed.table(job_speed.JOBS, self.runs)
                else:
                    print(part.read("out"))
                print()
            print(f"## After {self._seconds():.0f} s\n")
            print(*(f"- {part.name}: {part.verdict}" for part in self.everything), sep="\n")
        (out / "tables.md").write_text(page.getvalue())
        logs = (f"## {part.name}\n{part.read('errors')}" for part in self.everything if part.name != "tests")
        (out / "benchmarks.log").write_text("\n".join(logs))
        return is_well


def parsed():
    parser, names = argparse.ArgumentParser(description=__doc__), ["tests", *TURNS]
    parser.add_argument("parts", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"], help="the CPU is for a trial")
    parser.add_argument("--patience", type=float, default=1, help="a factor for all the time limits")
    for name in names:
        parser.add_argument(f"--{name}", default="", metavar="WORDS", help="more options for this part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; the parts are {', '.join(names)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    return options


def main():
    options = parsed()
    os.environ["NEUROSYM_DATA"] = str(data_folder().resolve())
    options.out.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # The parts would inherit a shell's "ignore".
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = Check(options, Path(scratch))
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            for part in check.everything:
                stack.callback(part.stop)
            check.run()
        is_well = check.write()
    print((options.out / "tables.md").read_text())
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
