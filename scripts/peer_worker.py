"""Runs other engines in their own environment, one JSON request and reply a line."""

import functools
import importlib.util
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

# The package itself is not installed here.
_spec = importlib.util.spec_from_file_location(
    "timing", Path(__file__).parents[1] / "tvm_sparse_ext/tools/timing.py"
)
timing = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(timing)


def tflite_flex(path):
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(path, signature_keys=["serving_default"])
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    interpreter = tf.lite.Interpreter(model_content=converter.convert(), num_threads=THREADS)
    runner = interpreter.get_signature_runner()
    feeds = {name: details["index"] for name, details in runner.get_input_details().items()}
    fetches = {name: details["index"] for name, details in runner.get_output_details().items()}
    del runner
    shapes = {}

    def run(inputs):
        # Cheaper than the signature runner, which resizes and allocates on every call.
        changed = [name for name in feeds if shapes.get(name) != inputs[name].shape]
        for name in changed:
            shapes[name] = inputs[name].shape
            interpreter.resize_tensor_input(feeds[name], shapes[name])
        if changed:
            interpreter.allocate_tensors()
        for name, index in feeds.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in fetches.items()}

    return run


def onnx_runtime(path):
    import onnxruntime
    import onnxruntime_extensions
    from tf2onnx import convert

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())  # for strings
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        sys.argv[1:] = ["--opset", "18", "--extra_opset", "ai.onnx.contrib:1"]
        sys.argv += ["--saved-model", path, "--output", file.name]
        convert.main()
        session = onnxruntime.InferenceSession(file.name, options)
    feeds = [value.name for value in session.get_inputs()]
    fetches = [value.name for value in session.get_outputs()]

    @functools.cache
    def keys(names):
        """The converter may have made the names lower case."""
        by_lower = {name.lower(): name for name in names}
        return [(feed, feed if feed in names else by_lower[feed]) for feed in feeds]

    def run(inputs):
        given = {feed: inputs[name] for feed, name in keys(tuple(inputs))}
        return dict(zip(fetches, session.run(None, given), strict=True))

    run.takes_text = True
    return run


def open_vino(path):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.compile_model(openvino.convert_model(path), "CPU", settings)
    request, fetches = model.create_infer_request(), [port.get_names() for port in model.outputs]
    feeds = [port.get_names() for port in model.inputs]

    @functools.cache
    def ordered(names):
        return [next(name for name in names if name in own) for own in feeds]

    def run(inputs):
        arrays = [inputs[name] for name in ordered(tuple(inputs))]
        results = request.infer(arrays, share_inputs=True).to_tuple()
        return {name: x for names, x in zip(fetches, results, strict=True) for name in names}

    run.takes_text = True
    return run


def embedding_bag(path, is_quantized=False):
    """From row offsets and with no pruning, which is less work than starting from COO."""
    import torch

    table, mode = torch.from_numpy(np.load(path)).clone(), Path(path).stem
    if is_quantized:
        table = torch.ops.quantized.embedding_bag_byte_prepack(table)

    def run(inputs):
        with torch.inference_mode():
            ids, offsets = torch.from_numpy(inputs["ids_1"]), torch.from_numpy(inputs["offsets"])
            if is_quantized:  # which only sums
                sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(table, ids, offsets)
                return {"y": sums.numpy()}
            return {"y": torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode).numpy()}

    return run


ENGINES = {
    "TFLite Flex": tflite_flex,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": open_vino,
    "PyTorch": embedding_bag,
    "PyTorch, 8 bits": functools.partial(embedding_bag, is_quantized=True),
}


def as_lists(arrays):
    """Arrays in a form that another release of NumPy can unpickle."""
    return {
        name: (x.dtype.str, x.shape, x.ravel().tolist() if x.dtype == object else x.tobytes())
        for name, x in arrays.items()
    }


def as_arrays(lists, as_text=False):
    def array(dtype, shape, items):
        if isinstance(items, bytes):
            return np.frombuffer(items, dtype).reshape(shape).copy()
        return np.array([x.decode() for x in items] if as_text else items, object).reshape(shape)

    return {name: array(*parts) for name, parts in lists.items()}


def serve(requests, replies):
    engine, inputs = None, []
    for line in requests:
        request = json.loads(line)
        try:
            if "engine" in request:
                engine = None  # so that its threads stop
                engine, reply = ENGINES[request["engine"]](request["path"]), True
            elif "inputs" in request:
                as_text = getattr(engine, "takes_text", False)
                given = pickle.loads(Path(request["inputs"]).read_bytes())
                inputs = [as_arrays(lists, as_text) for lists in given]
                Path(request["outputs"]).write_bytes(pickle.dumps(as_lists(engine(inputs[0]))))
                reply = True
            else:
                reply = timing.time_block(engine, inputs, request["seconds"])
        except (Exception, SystemExit) as error:
            print(error, file=sys.stderr)
            reply = None
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # the converters print
        serve(sys.stdin, channel)
