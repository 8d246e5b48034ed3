#!/usr/bin/env python3
"""Compile the kernels to PTX, or with --check compare that and assemble it for three GPUs.

It installs NVIDIA's compilers under target/. NVRTC is that of CUDA 12.0, because a driver refuses
PTX that is newer than itself.
"""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOOLS = HERE.parents[2] / "target" / "nvidia"
PACKAGES = ["nvidia-cuda-nvrtc-cu12==12.0.140", "nvidia-cuda-nvcc-cu12==12.9.86"]
MODULES = {
    "general": ["numbers", "runs", "tensors", "flags", "levels", "columns"],
    "casts": ["numbers", "typed", "casts"],
    "matrices": ["numbers", "typed", "matrices"],
    "rows": ["numbers", "typed", "rows"],
}
# With more, a multiprocessor cannot hold 1,280 threads of a typed kernel.
MOST_REGISTERS = 48
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17"]


def compile_source(parts):
    libraries = TOOLS / "nvidia/cuda_nvrtc/lib"
    ctypes.CDLL(libraries / "libnvrtc-builtins.so.12.0", ctypes.RTLD_GLOBAL)
    nvrtc, program = ctypes.CDLL(libraries / "libnvrtc.so.12"), ctypes.c_void_p()

    def text(name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer.value.decode()

    source = "".join(f'#line 1 "{it}.cu"\n' + (HERE / f"{it}.cu").read_text() for it in parts)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels", 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) or text("ProgramLog"):
        sys.exit(text("ProgramLog"))
    return text("PTX").rstrip() + "\n"


def assemble(path):
    for gpu in ["sm_75", "sm_90", "sm_120"]:
        ptxas = [TOOLS / "nvidia/cuda_nvcc/bin/ptxas", "-v", "--warning-as-error", f"-arch={gpu}"]
        done = subprocess.run([*ptxas, "-o", TOOLS / "cubin", path], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        registers = max(map(int, re.findall(r"Used (\d+) registers", done.stderr)))
        spills = sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", done.stderr)))
        print(f"{path.name} for {gpu}: {registers} registers, {spills} bytes of stack and spills")
        if gpu == "sm_90" and path.stem != "general" and (registers > MOST_REGISTERS or spills):
            sys.exit(done.stderr)


def main():
    if not TOOLS.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", TOOLS, *PACKAGES], check=True)
    for name, parts in MODULES.items():
        ptx, path = compile_source(parts), HERE / f"{name}.ptx"
        if sys.argv[1:] != ["--check"]:
            path.write_text(ptx)
        elif path.read_text() != ptx:
            sys.exit(f"{path.name} is not what the sources give; run {Path(__file__).name}")
        else:
            assemble(path)


if __name__ == "__main__":
    main()
