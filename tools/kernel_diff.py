"""Shows how the IR and the source of some fixed programs' kernels differ from those of another commit.

No kernel is built or run. The status is 1 if any kernel differs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "kernels"
BACK_ENDS = ("cpp", "triton")


class Recorded(Exception):
    """Ends a compilation before anything is built. The graph then runs in PyTorch."""


def write_kernels(folder: Path, names: list[str]) -> None:
    """Writes a file for each program and back end, with the Fuseline that is on the path."""
    import torch
    from kernel_programs import PROGRAMS

    import fuseline
    from fuseline.compiler.capture.graphs import Backend
    from fuseline.runtime.build import libraries

    texts: list[str] = []

    def record(_, program):
        for part in (program, *(preparation.program for preparation in program.preparations)):
            texts.extend(f"{kernel.ir}\n\n{uncommented(kernel.source)}" for kernel in part.kernels)
        raise Recorded

    def deferred(*args, library=libraries.library):
        """Only what Python waits for is built, such as the native check of the guards."""
        return SimpleNamespace(result=lambda: library(*args).result())

    Backend._load, libraries.library = record, deferred
    warnings.filterwarnings("ignore", "Fuseline failed to compile a graph: Recorded")
    warnings.filterwarnings("error", "Fuseline failed to compile a graph: (?!Recorded)")
    folder.mkdir(parents=True)
    for name in names or PROGRAMS:
        for back_end in BACK_ENDS:
            torch.manual_seed(0)
            program = PROGRAMS[name]()
            compiled = fuseline.compile(program.model, target=back_end, fullgraph=True, **program.options)
            with torch.set_grad_enabled(program.trains):
                result = compiled(*program.inputs)
                if program.trains:
                    result.sum().backward()
            (folder / f"{name}.{back_end}.txt").write_text("\n\n".join(dict.fromkeys(texts)), "utf-8")
            texts.clear()


def uncommented(source: str) -> str:
    """The comments name the lines of source that the ops came from, which move."""
    return "".join(line for line in source.splitlines(True) if not line.startswith(("// ", "# ")))


def kernels_of(tree: Path, folder: Path, names: list[str]) -> Path:
    """Each commit has its own copy of this file, which knows that commit's internals."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(tree), "FUSELINE_CACHE_DIR": scratch}
        command = [sys.executable, tree / "tools" / "kernel_diff.py", "--write", f"{scratch}/out", *names]
        subprocess.run(command, env=environment, check=True)
        shutil.rmtree(folder, ignore_errors=True)
        return Path(shutil.copytree(f"{scratch}/out", folder))


def kernels_of_commit(revision: str) -> Path:
    """A commit's kernels are written once and kept, because a commit does not change."""
    commit = subprocess.check_output(["git", "rev-parse", "--verify", f"{revision}^{{commit}}"], cwd=ROOT)
    if not (folder := RESULTS / commit.decode().strip()).exists():
        with tempfile.TemporaryDirectory() as tree:
            archive = subprocess.check_output(["git", "archive", folder.name], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            kernels_of(Path(tree), folder, [])
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help="names from kernel_programs.py; by default all")
    parser.add_argument("--base", default="HEAD", help="the commit to compare with")
    parser.add_argument("--new", help="the other commit; by default the working tree")
    parser.add_argument("--write", type=Path, help="only write the kernels, to this new folder")
    arguments = parser.parse_args()
    if arguments.write:
        write_kernels(arguments.write, arguments.programs)
        return 0
    base = kernels_of_commit(arguments.base)
    if arguments.new:
        new = kernels_of_commit(arguments.new)
    else:
        new = kernels_of(ROOT, RESULTS / "working-tree", arguments.programs)
    files = [path.name for path in sorted(new.iterdir())]
    changed = [name for name in files if subprocess.run(["diff", "-uN", base / name, new / name]).returncode]
    print(f"{len(changed)} of {len(files)} files differ.", *changed, sep="\n  ")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
