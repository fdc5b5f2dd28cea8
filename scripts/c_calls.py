"""`tvm_sparse.h` through ctypes, for the tests and the benchmarks of the C interface."""

import ctypes
from pathlib import Path

import numpy as np

from tvm_sparse_ext.runtime import strings
from tvm_sparse_ext.runtime.native import abi
from tvm_sparse_ext.runtime.signature import numpy_dtype

WORD, POINTER = ctypes.c_int64, ctypes.c_void_p


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{abi.Status(status).name}: {message}")


def tensors_of(arrays):
    """An array of `tse_tensor`, which keeps alive what it points to."""
    tensors = (abi.Tensor * len(arrays))()
    tensors.kept = []
    for tensor, (name, array) in zip(tensors, arrays.items(), strict=True):
        data, text, dtype = np.require(array, requirements="C"), np.zeros(0), array.dtype.name
        if array.dtype == object:
            (data, text), dtype = strings.pack(array.ravel().tolist()), "string"
        name, shape = ctypes.create_string_buffer(name.encode()), (WORD * array.ndim)(*array.shape)
        tensors.kept += [name, shape, data, text]
        tensor.name, tensor.type = ctypes.addressof(name), abi.TYPES.index(dtype)
        tensor.rank, tensor.shape = array.ndim, shape
        tensor.data, tensor.text = data.ctypes.data, text.ctypes.data
    return tensors


def _array_of(tensor):
    dtype, shape = abi.TYPES[tensor.type], tensor.shape[: tensor.rank]
    stored = numpy_dtype("int64" if dtype == "string" else dtype)
    data = ctypes.string_at(tensor.data, int(np.prod(shape)) * stored.itemsize)
    array = np.frombuffer(data, stored).reshape(shape)
    if dtype != "string":
        return array
    text = ctypes.string_at(tensor.text, int(array.max(initial=0)))
    return strings.unpack(array, np.frombuffer(text, np.uint8))


class CModel:
    """A model that the `libtvm_sparse.so` in `library_folder`, by default its own, has opened."""

    def __init__(self, folder, threads=0, flags=0, library_folder=None):
        self.library = ctypes.CDLL(str(Path(library_folder or folder, "libtvm_sparse.so")))
        self.library.tse_input.restype = self.library.tse_output.restype = ctypes.POINTER(abi.Spec)
        self.model = POINTER()
        self._check(
            "tse_open", bytes(Path(folder)), WORD(threads), WORD(flags), ctypes.byref(self.model)
        )

    def _check(self, function, *arguments):
        error = ctypes.c_char_p()
        if status := getattr(self.library, function)(*arguments, ctypes.byref(error)):
            message = error.value.decode()
            self.library.tse_free_error(error)
            raise Refused(status, message)

    def run(self, tensors):
        outputs = ctypes.POINTER(abi.Tensor)()
        self._check("tse_run", self.model, tensors, WORD(len(tensors)), ctypes.byref(outputs))
        made = outputs[: self.library.tse_output_count(self.model)]
        results = {ctypes.string_at(x.name).decode(): _array_of(x) for x in made}
        self.library.tse_free_outputs(outputs)
        return results

    def __call__(self, arrays):
        return self.run(tensors_of(arrays))

    def close(self):
        self.library.tse_close(self.model)
