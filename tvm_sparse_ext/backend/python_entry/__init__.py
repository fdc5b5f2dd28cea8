"""The native function that Python calls with a dictionary of inputs, as routines.

It reads a subset of what `runtime.inputs` takes, with the same result. For any other value it
calls back into Python, which converts that one value or says what is wrong with it. It reaches
CPython and NumPy through the addresses in `abi.Interpreter`, so C programs can load it too.
"""
