"""Runs other engines in their own environment, one JSON request and reply a line."""

import importlib.util
import json
import os
import sys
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
    import subprocess

    import onnxruntime

    command = [
        "-m",
        "tf2onnx.convert",
        "--opset",
        "18",
        "--saved-model",
        path,
        "--output",
        f"{path}.onnx",
    ]
    subprocess.run([sys.executable, *command], check=True, capture_output=True, timeout=600)
    session = onnxruntime.InferenceSession(f"{path}.onnx")
    feeds = [value.name for value in session.get_inputs()]
    fetches = [value.name for value in session.get_outputs()]
    return lambda inputs: dict(
        zip(fetches, session.run(None, {n: inputs[n] for n in feeds}), strict=True)
    )


def embedding_bag(path):
    """From row offsets and with no pruning, which is less work than starting from COO."""
    import torch

    table, mode = torch.from_numpy(np.load(path)).clone(), Path(path).stem

    def run(inputs):
        with torch.inference_mode():
            ids, offsets = torch.from_numpy(inputs["ids_1"]), torch.from_numpy(inputs["offsets"])
            return {"y": torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode).numpy()}

    return run


ENGINES = {"TFLite Flex": tflite_flex, "ONNX Runtime": onnx_runtime, "PyTorch": embedding_bag}


def serve(requests, replies):
    engine, inputs = None, []
    for line in requests:
        request = json.loads(line)
        try:
            if "engine" in request:
                engine, reply = ENGINES[request["engine"]](request["path"]), True
            elif "inputs" in request:
                inputs = [dict(np.load(path, allow_pickle=True)) for path in request["inputs"]]
                np.savez(request["outputs"], **engine(inputs[0]))
                reply = True
            else:
                reply = timing.time_block(engine, inputs, request["seconds"])
        except Exception as error:
            print(error, file=sys.stderr)
            reply = None
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # the converters print
        serve(sys.stdin, channel)
