#!/usr/bin/env python3
"""Remove each barrier, bounds check and wait of the CUDA code in turn, and see a test fail.

    tests/stand_in/mutate.py [TEXT...]    only the removals whose description has one of these

A kernel is changed in its source, from which the PTX that the stand-in runs is made again.
It works on a copy of the tree under target/.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "target/mutants/tree"
TESTS = ["cuda", "cuda_process", "cuda_old_driver"]
# Trying these first saves time.
LIKELIEST = {
    "casts.cu": ["typed::a_cast"],
    "matrices.cu": ["typed::any typed::columns"],
    "rows.cu": ["typed::rows typed::lists", "malformed::"],
    "columns.cu": ["columns::other columns::tensors malformed::o"],
    "flags.cu": ["kernels::an_ kernels::any_mask malformed::a"],
    "levels.cu": ["malformed::"],
    "numbers.cu": ["kernels::every"],
    "runs.cu": ["kernels::any_strides"],
    "tensors.cu": ["kernels::a_ kernels::any_strides"],
}

# A check is a line that leaves early on a comparison, unless it is one of these, which only choose.
CHECK = re.compile(r"if \((.*(?:[<>!]=?|==).*?)\) (?:return|break)\b")
CHOICES = [
    "type.size == 8",
    "exponent == top",
    "!fraction",
    "from.kind == RAW",
    "to.kind >= FLOAT",
    "from.kind == ONE && !target",
    "depth == chunk.depth",
    "job.rank == 1",
    "job.valid &&",
    "row >= step",  # those threads would repeat others' work
]
# The other checks, and the waits: a file, its text, and what takes its place.
OTHERS = [
    ("flags.cu", " && first + k < job.count", ""),
    ("flags.cu", "least(start + next, end)", "start + next"),
    ("flags.cu", "least(first + each, job.spans)", "first + each"),
    ("tensors.cu", "least(LINES, across.extent - left)", "LINES"),
    ("tensors.cu", "least(height, along.extent - top)", "height"),
    ("columns.cu", "least(LINES, job.line_count - left)", "LINES"),
    ("columns.cu", "least(height, job.count - top)", "height"),
    ("columns.cu", "least(job.group, rows.count - position)", "job.group"),
    ("columns.cu", "least(extent, own.limit)", "extent"),
    ("levels.cu", "least(rest, count - done)", "count - done"),
    ("levels.cu", "return is_inside(first, count, link.limit)", "return true"),
    ("levels.cu", "return count % link.size == 0", "return true"),
    ("casts.cu", "left > (i32)((LOADS - 1) * THREADS)", "left > 0"),
    ("casts.cu", "vector == left ? job.rest : N", "N"),
    ("matrices.cu", "is_usual = left > (i32)((LOADS - 1) * WARP)", "is_usual = left > 0"),
    ("matrices.cu", "if (left > (i32)((LOADS - 1) * WARP))", "if (left > 0)"),
    ("matrices.cu", "min(height, rows - top)", "height"),
    ("matrices.cu", "min(job.band, job.width - first)", "job.band"),
    ("rows.cu", "min(first + k * THREADS, job.count - 1)", "first + k * THREADS"),
    ("rows.cu", "least(row, job.rows - 1)", "row"),
    ("rows.cu", "start > end || ", ""),
    ("rows.cu", "end > job.items || ", ""),
    ("rows.cu", "min(first + LOADS * THREADS, job.count)", "first + LOADS * THREADS"),
    ("memory/cuda/queue.rs", "cuda::enqueue(theirs, || Ok(()))?.precede(stream)?", "_ = theirs"),
    ("memory/cuda/queue.rs", "|event| event.precede(stream)", "|_| Result::<()>::Ok(())"),
    (
        "memory/cuda/queue.rs",
        "|fence| fence.order_before(stream, true)",
        "|_| Result::<()>::Ok(())",
    ),
    ("memory/cuda/queue.rs", "|fence| fence.add_read(&done)", "drop"),
    ("memory/cuda/queue.rs", "|fence| fence.add_write(&done)", "drop"),
    ("memory/cuda/queue.rs", "done.precede(&theirs)", "Ok(drop(theirs))"),
    ("memory/cuda/queue.rs", "done.synchronize()", "Ok(())"),
    ("memory/deferred.rs", "flatten().all(|event| event.is_done())", "all(|_| true)"),
    ("memory/deferred.rs", "|| event.wait_before_free()", "|| true"),
    ("memory/owner.rs", "!fence.wait_before_free()", "false"),
    ("memory/owner.rs", "fence.wait_until_unused()?", "_ = fence"),
    ("cuda/fence.rs", "events.extend(self.after_all_streams().ok()??)", ""),
    ("memory/owner.rs", "if fence.is_idle()", "if true"),
    ("memory/deferred.rs", "cuda::is_background() && block", "false && block"),
    ("cuda/fence.rs", "event.synchronize()?", ""),
    ("cuda/event.rs", "result::stream::synchronize(stream.cu_stream())", "Ok(())"),
    ("array/export.rs", "self.buffers[0].to_buffer().synchronize()?", ""),
    ("loader/run/destination.rs", "_ = room.pool().wait_until_within(limit)", "_ = (room, limit)"),
]


def removals():
    """Each as a description, a path and its changed text."""
    for path in sorted((COPY / "src/kernel/cuda").glob("*.cu")):
        lines = path.read_text().split("\n")
        for index, line in enumerate(lines):
            check = CHECK.search(line)
            if "__syncthreads();" in line:
                changed = ""
            elif check and not any(choice in check[1] for choice in CHOICES):
                # The condition still runs, since a call in it may do more than check.
                changed = line.replace(check[1], f"({check[1]}) & (threadIdx.x == 999)")
            else:
                continue
            text = "\n".join([*lines[:index], changed, *lines[index + 1 :]])
            yield f"{path.name}:{index + 1}: {line.strip()}", path, text
    for name, old, new in OTHERS:
        path = COPY / ("src/kernel/cuda" if name.endswith(".cu") else "src") / name
        text = path.read_text()
        assert text.count(old) == 1, f"{name} does not have {old!r} once"
        yield f"{name}: {old}", path, text.replace(old, new)


def first_failure(programs, path=Path()):
    # A removal that does not compile would fail every test, and prove nothing.
    if path.suffix == ".cu":
        subprocess.run([sys.executable, COPY / "src/kernel/cuda/write_ptx.py"], check=True)
    build = [COPY / "tests/stand_in/build", COPY / "target/tmp"]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    likeliest = [[programs[0], *it.split()] for it in LIKELIEST.get(path.name, ["ordering::"])]
    for arguments in likeliest + [[program] for program in programs]:
        command = ["timeout", "150", *arguments, "--test-threads", "1"]
        with subprocess.Popen(
            command, cwd=COPY, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as run:
            line = ""
            for line in run.stdout:
                if "FAILED" in line:
                    run.terminate()
                    break
        if run.returncode:
            return line.strip() or "a crash"
    return None


def build_tests():
    command = ["cargo", "test", "--features=cuda", "--no-run", "--message-format=json"]
    command += [f"--test={name}" for name in TESTS]
    built = subprocess.run(command, cwd=COPY, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout[-3000:] + built.stderr
    messages = [json.loads(line) for line in built.stdout.splitlines()]
    programs = {it["target"]["name"]: it["executable"] for it in messages if it.get("executable")}
    return [programs[name] for name in TESTS]


def main():
    os.environ.pop("CARGO_TARGET_DIR", None)
    os.environ["CARGO_INCREMENTAL"] = "1"
    for name in ["src", "tests", "docs", "benches", "examples"]:
        shutil.rmtree(COPY / name, ignore_errors=True)
        shutil.copytree(ROOT / name, COPY / name, copy_function=shutil.copy)
    for name in ["Cargo.toml", "Cargo.lock", "README.md"]:
        shutil.copy(ROOT / name, COPY)
    (COPY / "target").mkdir(exist_ok=True)
    if not (COPY / "target/nvidia").exists() and (ROOT / "target/nvidia").exists():
        (COPY / "target/nvidia").symlink_to(ROOT / "target/nvidia")
    programs, survivors = build_tests(), 0
    assert first_failure(programs) is None, "the tests fail as they are"
    for description, path, text in list(removals()):
        if sys.argv[1:] and not any(word in description for word in sys.argv[1:]):
            continue
        original = path.read_text()
        path.write_text(text)
        failure = first_failure(build_tests() if path.suffix == ".rs" else programs, path)
        path.write_text(original)
        for ptx in (ROOT / "src/kernel/cuda").glob("*.ptx"):
            (COPY / ptx.relative_to(ROOT)).write_text(ptx.read_text())
        survivors += failure is None
        print(f"{description}\n    {failure or 'NO TEST FAILED'}", flush=True)
    sys.exit(f"{survivors} removals were not noticed" if survivors else 0)


if __name__ == "__main__":
    main()
