"""Runs tests in several pytest processes, under a deadline. It is also the plugin that those processes load.

pytest-xdist may be missing, and it would not replace a process whose CUDA context has been lost to a faulty
kernel: every later test there would fail. Here a process claims each test by creating a file, and writes
the outcome into it. So a new process can take over from one that has ended.
"""

import faulthandler
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
FOLDER_VARIABLE = "SHARED_TESTS_FOLDER"
LONGEST_TEST_SECONDS = 150
FIRST = "test_gpu.py"  # it tests what only a GPU has
_RANKS = ("passed", "skipped", "failed")


class Outcome(NamedTuple):
    status: str  # one of _RANKS, or "unfinished" or "not run"
    details: str = ""


def run(arguments: Sequence[str], folder: Path, jobs: int, deadline: float) -> dict[str, Outcome]:
    """The outcome of each test that pytest's arguments select. The deadline is one of `time.monotonic`."""
    (folder / "claims").mkdir(parents=True)
    started, running = 0, dict[subprocess.Popen[bytes], Path]()
    ended: dict[int, Path] = {}  # the logs of processes that ended by themselves

    def start() -> None:
        nonlocal started
        started += 1
        command = [sys.executable, "-m", "pytest", "-p", __name__, "-p", "no:cacheprovider", "-q", *arguments]
        command += ["--continue-on-collection-errors", "--tb=short", f"--basetemp={folder}/temp{started}"]
        environment = os.environ | {FOLDER_VARIABLE: str(folder), "OMP_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with (log := folder / f"log{started}").open("w") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0
            )
        running[process] = log

    try:
        for _ in range(jobs):
            start()
        while running and time.monotonic() < deadline:
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                ended[process.pid] = running.pop(process)
                claims = _claims(folder)
                has_worked = any(claim["process"] == process.pid for claim in claims.values())
                if has_worked and len(claims) < len(_collected(folder)):
                    start()
    finally:
        for process in running:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return _outcomes(folder, ended)


def _outcomes(folder: Path, ended: dict[int, Path]) -> dict[str, Outcome]:
    if not (collected := _collected(folder)):
        return {"pytest": Outcome("failed", f"No test was collected.\n{_tail(folder / 'log1')}")}
    outcomes = dict.fromkeys(collected, Outcome("not run"))
    for test, claim in _claims(folder).items():
        if claim["status"] == "unfinished" and claim["process"] in ended:
            outcomes[test] = Outcome("failed", f"It crashed or hung.\n{_tail(ended[claim['process']])}")
        else:
            outcomes[test] = Outcome(claim["status"], claim["details"])
    for path in folder.glob("uncollected-*"):
        name, details = json.loads(path.read_text())
        is_missing = "ModuleNotFoundError: No module named" in details and "named 'fuseline" not in details
        outcomes[name] = Outcome("skipped" if is_missing else "failed", details)
    return outcomes


def _collected(folder: Path) -> list[str]:
    return json.loads((folder / "collected").read_text()) if (folder / "collected").exists() else []


def _claims(folder: Path) -> dict[str, dict[str, Any]]:
    claims = (json.loads(path.read_text()) for path in (folder / "claims").iterdir())
    return {claim["test"]: claim for claim in claims}


def _tail(log: Path) -> str:
    return log.read_text(errors="replace")[-4000:]


# What follows runs in the pytest processes.

_reports: list[Any] = []


def pytest_runtestloop(session: Any) -> bool:
    """After the first file the order is mixed, so that a run that is cut short still samples everything."""
    items = sorted(session.items, key=lambda item: (item.path.name != FIRST, _key(item.nodeid)))
    _publish("collected", [item.nodeid for item in items])
    log = os.dup(2)  # pytest redirects the standard error during a test
    for item in items:
        name, claim = f"claims/{_key(item.nodeid)}", {"test": item.nodeid, "process": os.getpid()}
        if not _publish(name, claim | Outcome("unfinished")._asdict(), exclusive=True):
            continue
        _reports.clear()
        faulthandler.dump_traceback_later(LONGEST_TEST_SECONDS, exit=True, file=log)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=session)  # keeps the session's fixtures
        worst = max(_reports, key=lambda report: _RANKS.index(report.outcome))
        is_usable = device_is_usable()
        faulthandler.cancel_dump_traceback_later()
        outcome = Outcome(worst.outcome, worst.longreprtext if worst.failed else "")
        if not is_usable and not worst.failed:
            outcome = Outcome("failed", "It left the GPU unusable.")
        _publish(name, claim | outcome._asdict())
        if not is_usable:
            break
    return True


def pytest_runtest_logreport(report: Any) -> None:
    _reports.append(report)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _publish(f"uncollected-{_key(report.nodeid)}", [report.nodeid, report.longreprtext])


def device_is_usable() -> bool:
    """After an illegal access or a device-side assertion, every CUDA call of the process raises."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _key(test: str) -> str:
    return hashlib.sha256(test.encode()).hexdigest()[:20]


def _publish(name: str, content: Any, exclusive: bool = False) -> bool:
    """Writes a whole file at once. With `exclusive`, it says whether this process was the first to."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    if exclusive and (folder / name).exists():
        return False
    (draft := folder / f"draft{os.getpid()}").write_text(json.dumps(content))
    try:
        (os.link if exclusive else os.replace)(draft, folder / name)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True
