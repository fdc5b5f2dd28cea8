"""Stands in for `nvcc --fatbin`: g++ compiles the same source, with each access checked.

Its first two arguments are the stand-in's folder and the real nvcc, which does all else.
"""

import itertools
import os
import re
import struct
import subprocess
import sys

FLAGS = [
    *("-std=c++17", "-O0", "-w", "-fPIC", "-fsanitize=kernel-address"),
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"),
    "--param=asan-globals=0",
]
_KERNEL = 'extern "C" __global__ void'
_SHARED = r"__shared__ (?:\w+\(\d+\) )?(\w+) (\w+)\[(\d+)\];"


def translated(source, flushes):
    """Without TVM's preamble, which `device.h` replaces."""
    numbers = itertools.count()
    source = re.sub(
        _SHARED,
        lambda m: (
            f"auto* {m[2]} = ({m[1]}*)standin_shared({next(numbers)}, sizeof({m[1]}[{m[3]}]));"
        ),
        source[source.index(_KERNEL) :],
    )
    # A kernel's definition comes after its declaration.
    bodies = {re.search(r"(\w+)\(\D", text)[1]: text for text in source.split(_KERNEL)[1:]}
    return source + "".join(
        f"\nKERNEL({name}, {int('__sync' in body or '__shfl' in body)}, {int(flushes)})"
        for name, body in bodies.items()
    )


def main(folder, real_nvcc, *arguments):
    if "--version" in arguments:
        print("the stand-in for", flush=True)  # so that no cache takes it for the real one
    if "--fatbin" not in arguments:
        os.execv(real_nvcc, [real_nvcc, *arguments])
    output = arguments[arguments.index("-o") + 1]
    with open(next(x for x in arguments if x.endswith(".cu"))) as file:
        source = translated(file.read(), "--ftz=true" in arguments)
    command = ["g++", *FLAGS, "-include", f"{folder}/device.h", "-shared", "-Wl,-Bsymbolic,-s"]
    command += ["-o", output, "-xc++", "-", "-xnone", f"{folder}/libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    with open(output, "r+b") as file:
        library = file.read()
        file.seek(0)
        file.write(b"STAND-IN" + struct.pack("q", len(library)) + library)


if __name__ == "__main__":
    main(*sys.argv[1:])
