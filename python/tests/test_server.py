"""`tvm-sparse serve`, called over REST and with TensorFlow Serving's own gRPC client."""

import base64
import gzip
import http.client
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format
from harness import assert_close, free_ports
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from signature_model import IDS, expected, save_two_heads
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools.cli import main
from tvm_sparse_ext.tools.server import messages, rest, tensors, versions

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = sys.modules["tvm"] = None
from tvm_sparse_ext.tools.cli import main
sys.exit(main())
"""


def eventually(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, base, *options):
        self.rest_port, self.port = free_ports()
        self._log = base.parent / f"log-{self.port}"
        ports = f"--port={self.port}", f"--rest_api_port={self.rest_port}"
        flags = "--model_name=m", f"--model_base_path={base}", "--file_system_poll_wait_seconds=.05"
        with self._log.open("w") as log:
            command = [sys.executable, "-c", WITHOUT_TENSORFLOW, "serve", *ports, *flags, *options]
            self.process = subprocess.Popen(command, stderr=log)
        self.channel = grpc.insecure_channel(
            f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)]
        )
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.rest_port, timeout=60)

    def http(self, path, body=None, **headers):
        connection = self.connect()
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, (json.loads if is_json else bytes.decode)(response.read())

    def post(self, body, path="/v1/models/m:predict", **headers):
        return self.http(path, body, **headers)

    def states(self):
        return {
            int(x["version"]): x["state"]
            for x in self.http("/v1/models/m")[1]["model_version_status"]
        }

    def predict(self, inputs, output_filter=(), **spec):
        protos = {
            k: x if isinstance(x, dict) else tf.make_tensor_proto(x) for k, x in inputs.items()
        }
        request = predict_pb2.PredictRequest(
            model_spec={"name": "m", **spec}, inputs=protos, output_filter=output_filter
        )
        return self.stub.Predict(request, 60)


@contextmanager
def serving(base, *options):
    server = Server(base, *options)
    try:
        eventually(lambda: "gRPC is at" in server.log or server.process.poll() is not None)
        assert server.process.poll() is None, server.log
        yield server
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log, server.log
    finally:
        server.channel.close()
        server.process.kill()
        server.process.wait()


@pytest.fixture(scope="module")
def artefact(tmp_path_factory):
    """Its signatures: one output, several outputs, strings, a sparse input, and a scalar."""
    root, folder = tf.Module(), tmp_path_factory.mktemp("kinds")
    root.table = tf.Variable(np.arange(20, dtype="float32").reshape(10, 2) / 10)
    ids, x = tf.TensorSpec([None], tf.int64, "ids"), tf.TensorSpec([None], tf.float32, "x")
    functions = {
        "serving_default": (lambda ids: {"rows": tf.gather(root.table, ids)}, [ids]),
        "pair": (lambda ids, x: {"same": ids, "inverse": 1 / x}, [ids, x]),
        "text": (lambda s: {"text": s, "raw_bytes": s}, [tf.TensorSpec([None], tf.string, "s")]),
        "bag": (
            lambda bag: {
                "sum": tf.nn.safe_embedding_lookup_sparse(root.table, bag, combiner="sum")
            },
            [tf.SparseTensorSpec([None, None], tf.int64)],
        ),
        "total": (lambda x: {"total": tf.reduce_sum(x)}, [x]),
    }
    signatures = {k: tf.function(f, specs, autograph=False) for k, (f, specs) in functions.items()}
    tf.saved_model.save(root, str(folder / "source"), signatures)
    tse.compile(folder / "source", signature="all").save(folder / "base/0007")
    return folder / "base/0007"


@pytest.fixture(scope="module")
def server(artefact):
    with serving(artefact.parent, "--max_request_bytes=1000000") as running:
        yield running


ROWS = [[0.2, 0.3], [1.8, 1.9]]
RAW = {"b64": base64.b64encode(b"\xff\0").decode()}


@pytest.mark.parametrize(
    ("signature", "request_", "reply"),
    [
        ("", {"instances": [1, 9]}, {"predictions": ROWS}),
        ("", {"instances": [{"ids": 1}, {"ids": 9}]}, {"predictions": ROWS}),
        ("serving_default", {"inputs": [1, 9]}, {"outputs": ROWS}),
        ("", {"inputs": {"ids": [1, 9], "other": 0}, "id": 1}, {"outputs": ROWS}),
        ("", {"instances": []}, {"predictions": []}),
        (
            "pair",
            {"instances": [{"ids": 2**63 - 1, "x": 0}, {"ids": -1, "x": float("-inf")}]},
            {
                "predictions": [
                    {"inverse": float("inf"), "same": 2**63 - 1},
                    {"inverse": 0, "same": -1},
                ]
            },
        ),
        (
            "pair",
            {"inputs": {"ids": [1], "x": [5, 10]}},
            {"outputs": {"inverse": [0.2, 0.1], "same": [1]}},
        ),
        (
            "text",
            {"instances": ["é", RAW]},
            {
                "predictions": [
                    {"raw_bytes": {"b64": "w6k="}, "text": "é"},
                    {"raw_bytes": RAW, "text": RAW},
                ]
            },
        ),
        ("bag", {"instances": [[1], []]}, {"predictions": [ROWS[0], [0, 0]]}),
        (
            "bag",
            {"inputs": {"bag": [[0, 0]], "bag_1": [9], "bag_2": [1, 1]}},
            {"outputs": ROWS[1:]},
        ),
        ("total", {"inputs": [1, 2]}, {"outputs": 3}),
    ],
)
def test_rest_replies(server, signature, request_, reply):
    assert server.post({"signature_name": signature, **request_}) == (200, reply)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"instances": [10]}, "'ids'.*index 10 is not in"),
        ({"instances": ["a"]}, "'ids' must be int64"),
        ({"instances": [None]}, "'ids' must be int64"),
        ({"instances": [2**64]}, "'ids' holds"),
        ({"instances": [[1, 2], [3]]}, "'ids' is not a rectangular"),
        ({"inputs": {"ids": {"a": 1}}}, "'ids' must be"),
        ({"instances": [{"ids": 1}, {"id": 1}]}, "'id' is in only one of instance 1"),
        ({"instances": [{"ids": 1, "id": 1}]}, "'id' is unknown"),
        ({"inputs": {}}, "'ids' is missing"),
        ({"instances": [1], "inputs": [1]}, "either"),
        ({"instances": 1}, "must be a list"),
        ([1], "must be an object"),
        ({"instances": [1], "signature_name": "x" * 100_000}, "compiled with 'serving_default'"),
        ({"instances": [1], "signature_name": 1}, "must be a string"),
        ({"instances": [1], "signature_name": "pair"}, "several inputs"),
        ({"instances": [1], "signature_name": "total"}, "'total' has the shape"),
        ({"instances": [{"b64": "!"}], "signature_name": "text"}, "not base64"),
        ({"instances": [1], "signature_name": "text"}, "'s' must hold str"),
        ({"inputs": {"bag": 3}, "signature_name": "bag"}, "'bag'"),
        ("", "JSON Parse error"),
        ('{"inputs": [1], "inputs": [2]}', "duplicate"),
        ('{"inputs": ' + "[" * 400_000, "recursion limit"),
        ('{"inputs": ' + "[" * 150 + "]" * 150 + "}", "'ids'"),
        ('{"inputs": [' + "9" * 500_000 + "]}", "JSON Parse error"),
    ],
    ids=range(24),
)
def test_bad_rest_requests(server, body, message):
    status, reply = server.post(body)
    assert status == 400 and re.search(message, reply["error"]), reply
    assert server.post({"instances": [1, 9]}) == (200, {"predictions": ROWS})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**65) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from("ids x s bag bag_1 bag_2 b64 indices values dense_shape".split()),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)


@hypothesis.settings(max_examples=400)
@hypothesis.given(
    st.sampled_from(["", "pair", "text", "bag"]), st.sampled_from(["instances", "inputs"]), JSON
)
def test_no_request_is_the_servers_fault(server, signature, form, value):
    assert server.post({"signature_name": signature, form: value})[0] in (200, 400), server.log


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/v1/models/m/versions/7:predict", 200, ""),
        ("/v1/models/m/versions/6:predict", 404, "Servable not found for request: Specific(m, 6)"),
        ("/v1/models/other:predict", 404, "Servable not found for request: Latest(other)"),
        ("/v1/models/m/labels/stable:predict", 400, "version label: stable"),
        ("/v1/models/m:classify", 501, "use predict"),
        ("/v2/models/m:predict", 400, "Malformed request: POST /v2/models/m:predict"),
    ],
)
def test_paths(server, path, status, message):
    found, reply = server.post({"inputs": [1]}, path)
    assert found == status and message in reply.get("error", "")


def test_the_size_of_a_body(server):
    fitting, large = (b'{"inputs": [1, 9]' + b" " * size + b"}" for size in (900_000, 50_000_000))
    zipped = {"Content-Encoding": "gzip"}
    assert server.post(fitting, Expect="100-continue") == (200, {"outputs": ROWS})
    assert server.post(gzip.compress(fitting), **zipped) == (200, {"outputs": ROWS})
    assert server.post(gzip.compress(large), **zipped)[0] == 413
    assert server.post(b"not gzip", **zipped)[0] == 400
    assert server.post(iter([fitting, fitting]))[0] == 413
    status, reply = server.post(b"", **{"Content-Length": str(2**40)})  # and nothing is sent
    assert status == 413 and "--max_request_bytes" in reply["error"]
    assert (
        refusal(server, {"ids": np.zeros(200_000, "int64")}).code()
        == grpc.StatusCode.RESOURCE_EXHAUSTED
    )


def test_status(server):
    fine = {"error_code": "OK", "error_message": ""}
    reply = {"model_version_status": [{"version": "7", "state": "AVAILABLE", "status": fine}]}
    assert server.http("/v1/models/m") == server.http("/v1/models/m/versions/7") == (200, reply)
    assert server.http("/v1/models/m/versions/1") == (
        404,
        {"error": "Could not find version 1 of model m"},
    )
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m"})
    answer = model_service_pb2_grpc.ModelServiceStub(server.channel).GetModelStatus(request)
    assert json_format.MessageToDict(answer, True) == reply


def test_metadata(server, artefact):
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "m"}, metadata_field=["signature_def"]
    )
    reply, found = server.stub.GetModelMetadata(request), get_model_metadata_pb2.SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(found) and reply.model_spec.version.value == 7
    status, as_json = server.http("/v1/models/m/metadata")
    assert as_json["model_spec"] == {"name": "m", "signature_name": "", "version": "7"}
    assert json_format.ParseDict(as_json["metadata"]["signature_def"], type(found)()) == found
    loaded = tf.saved_model.load(str(artefact.parents[1] / "source"))
    assert status == 200 and set(found.signature_def) == set(loaded.signatures)
    for key, definition in found.signature_def.items():
        specs = loaded.signatures[key].structured_input_signature[1]
        own = {k: tf.TensorSpec(x.tensor_shape, x.dtype, k) for k, x in definition.inputs.items()}
        assert own == specs and set(definition.outputs) == set(
            loaded.signatures[key].structured_outputs
        )


def test_our_messages_are_servings():
    """Each field that we declare has the name, number and type that it has there."""

    def check(own, theirs, seen):
        for field in own.fields if own not in seen else ():
            other = theirs.fields_by_name[field.name]
            if field.full_name.endswith("InputTensor.tensor_shape"):  # which we leave as bytes
                continue
            assert (field.number, field.type, field.is_repeated) == (
                other.number,
                other.type,
                other.is_repeated,
            )
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number
            if field.message_type:
                check(field.message_type, other.message_type, {own, *seen})

    for module in (predict_pb2, get_model_metadata_pb2, get_model_status_pb2):
        for name in messages.CLASSES.keys() & module.DESCRIPTOR.message_types_by_name.keys():
            check(messages.CLASSES[name].DESCRIPTOR, getattr(module, name).DESCRIPTOR, set())


def test_grpc_replies(server):
    reply = server.predict({"ids": np.int64([1, 9])}, version={"value": 7})
    assert_close(np.float32(reply.outputs["rows"].float_val), np.float32(ROWS).ravel())
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (
        7,
        "serving_default",
    )
    reply = server.predict({"s": [b"\xff\0", b""]}, ["text"], signature_name="text")
    assert {k: list(x.string_val) for k, x in reply.outputs.items()} == {"text": [b"\xff\0", b""]}
    reply = server.predict({"x": np.float32([])}, signature_name="total")
    assert_close(tf.make_ndarray(reply.outputs["total"]), np.float32(0))


def refusal(server, *arguments, **spec):
    with pytest.raises(grpc.RpcError) as caught:
        server.predict(*arguments, **spec)
    return caught.value


def shaped(*sizes, **fields):
    return {
        "ids": {"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": n} for n in sizes]}} | fields
    }


@pytest.mark.parametrize(
    "inputs",
    [
        {"ids": np.int64([-1])},
        {"ids": np.float32([0.5])},
        {},
        shaped(2**40, int64_val=[1]),
        shaped(2**62, 2**62, 0),
        shaped(-1, int64_val=[1]),
        shaped(-2, -1, int64_val=[1, 2]),
        shaped(1, tensor_content=b"123"),
        shaped(1, int64_val=[1, 2]),
        shaped(*[2**62] * 50_000),
        shaped(1, dtype="DT_COMPLEX64"),
    ],
    ids=range(11),
)
def test_bad_grpc_requests(server, inputs):
    error = refusal(server, inputs)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and "'ids'" in error.details()


def test_other_grpc_refusals(server):
    ids, codes = {"ids": np.int64([1])}, grpc.StatusCode
    assert refusal(server, ids, name="é" * 100_000).code() == codes.NOT_FOUND
    assert refusal(server, ids, version={"value": 0}).code() == codes.NOT_FOUND
    for names in (["other"], ["rows", "rows"]):
        assert "output_filter" in refusal(server, ids, names).details()
    with pytest.raises(grpc.RpcError, match="not a PredictRequest"):
        server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(b"\xff")


NUMBERS = st.sampled_from(
    [x for x in messages.DATA_TYPES if x not in ("string", "bfloat16")]
).flatmap(
    lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)


@hypothesis.given(NUMBERS)
def test_tensors_are_tensorflows(array):
    own = messages.CLASSES["TensorProto"]
    tensors.write_tensor(array, written := own())
    theirs = tf.make_tensor_proto(array)
    np.testing.assert_array_equal(
        tf.make_ndarray(theirs.FromString(written.SerializeToString())), array, strict=True
    )
    for tensor in (theirs.FromString(written.SerializeToString()), theirs):
        sent = predict_pb2.PredictRequest(inputs={"x": tensor}).SerializeToString()
        inputs = messages.CLASSES["PredictRequest"].FromString(sent).inputs
        np.testing.assert_array_equal(tensors.read_tensors(inputs)["x"], array)


@hypothesis.given(NUMBERS)
def test_json_keeps_every_number(array):
    found = np.array(json.loads(rest.format_reply({"x": array}, False))["outputs"], array.dtype)
    np.testing.assert_array_equal(found.reshape(array.shape), array)


def test_metrics(server):
    def sample(name):
        lines = server.http("/monitoring/prometheus/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    names = [
        ':tensorflow:serving:request_count{model_name="m",status="OK"}',
        ':tensorflow:serving:request_count{model_name="m",status="NOT_FOUND"}',
        ":tensorflow:serving:request_latency_count",
        ":tensorflow:serving:runtime_latency_count",
    ]
    eventually(lambda: sample("tvm_sparse_in_flight") == 0)
    before = np.array(list(map(sample, names)))
    (
        server.post({"inputs": [1]}),
        server.predict({"ids": np.int64([1])}),
        server.http("/v1/models/x"),
    )
    eventually(lambda: sample("tvm_sparse_in_flight") == 0)
    assert (list(map(sample, names)) - before).tolist() == [2, 1, 2, 2]
    assert sample("tvm_sparse_version") == 7 and sample("process_resident_memory_bytes") > 0


def test_it_listens_on_loopback_and_does_not_share_a_port(server, artefact, capfd):
    assert f"REST is at http://127.0.0.1:{server.rest_port}/" in server.log
    assert f"gRPC is at 127.0.0.1:{server.port}" in server.log
    command = [
        sys.executable,
        "-m",
        "tvm_sparse_ext",
        "serve",
        f"--model_base_path={artefact.parent}",
    ]
    for ports in ([f"--port={server.port}"], ["--port=0", f"--rest_api_port={server.rest_port}"]):
        second = subprocess.run([*command, *ports], capture_output=True, text=True, timeout=60)
        assert second.returncode == 1 and "cannot listen on" in second.stderr
    assert main(["serve", f"--model_base_path={artefact}"]) == 1
    assert "must hold numbered" in capfd.readouterr().err


def test_a_full_queue_refuses_and_sigterm_finishes_what_is_in_it(artefact):
    body = b'{"inputs": [1, 9]}'
    with serving(artefact.parent, "--max_queue=1") as server:
        slow = server.connect()
        slow.request("POST", "/v1/models/m:predict", body[:5], {"Content-Length": str(len(body))})
        eventually(lambda: server.post(body)[0] == 503)
        assert refusal(server, {"ids": np.int64([1])}).code() == grpc.StatusCode.UNAVAILABLE
        assert server.states() == {7: "AVAILABLE"}
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping" in server.log)
        slow.send(body[5:])
        assert json.loads(slow.getresponse().read()) == {"outputs": ROWS}
        assert server.process.wait(60) == 0


def test_versions_are_swapped_without_a_failed_request(tmp_path):
    (base := tmp_path / "base").mkdir()
    sources = [save_two_heads(tmp_path / f"source{bias}", bias) for bias in (0.0, 0.5)]
    scores = {number: expected(sources[number > 1])["score"] for number in (1, 3, 4)}
    tse.compile(sources[1]).save(tmp_path / "compiled")
    done, seen = threading.Event(), set()

    def call_until_done(server):
        while not done.is_set():
            reply = server.predict({"ids": np.int64(IDS)})
            seen.add(number := reply.model_spec.version.value)
            assert_close(tf.make_ndarray(reply.outputs["score"]), scores[number])
            assert server.post({"instances": IDS})[0] == 200
            time.sleep(0.002)

    with serving(base) as server, ThreadPoolExecutor(2) as callers:
        assert server.post({"instances": IDS})[0] == 404
        shutil.copytree(sources[0], base / "1")
        eventually(lambda: "serving version 1" in server.log)
        _, reply = server.post({"instances": IDS, "signature_name": "cvr"})
        assert_close(np.float32(reply["predictions"]), expected(sources[0], "cvr")["score"])
        calls = [callers.submit(call_until_done, server) for _ in range(2)]
        try:
            shutil.copytree(sources[1], base / "2", ignore=shutil.ignore_patterns("*.data-*"))
            eventually(lambda: "version 2 is not loaded: " in server.log)
            shutil.copytree(tmp_path / "compiled", tmp_path / "3")
            [weights] = (tmp_path / "3").glob("weights-*")
            whole = weights.read_bytes()
            weights.write_bytes(whole[:1000])
            (tmp_path / "3").rename(base / "3")
            eventually(lambda: "version 3 is not loaded: " in server.log)
            assert server.states() == {3: "END", 2: "END", 1: "AVAILABLE"}
            (base / "3" / weights.name).write_bytes(whole)
            eventually(lambda: 3 in seen or any(call.done() for call in calls))
            shutil.copytree(base / "3", base / "4")
            eventually(lambda: 4 in seen or any(call.done() for call in calls))
        finally:
            done.set()
        for call in calls:
            call.result()
        assert seen == {1, 3, 4} and server.states()[4] == "AVAILABLE"


def test_which_version_is_kept(tmp_path, monkeypatch):
    def open_version(folder, _stopping):
        opened.append(folder.name)
        if (text := (folder / "model").read_text()) == "growing":
            (folder / "model").write_text("grown since")
        if text == "bad":
            raise tse.InvalidModelError("it is bad")
        return text

    def after(number, text):
        if text is None:
            shutil.rmtree(tmp_path / str(number))
        else:
            (tmp_path / str(number)).mkdir(exist_ok=True)
            (tmp_path / str(number) / "model").write_text(text)
        kept.refresh()
        return kept.current[:2]

    monkeypatch.setattr(versions, "_SETTLING_SECONDS", 0)
    opened, kept = [], versions.Versions(tmp_path, open_version)
    (tmp_path / "temp-99").mkdir()
    assert after(9, "nine") == (9, "nine") == after(2, "two")
    assert after(10, "ten") == (10, "ten") == after(11, "bad")
    assert after(10, "ten, all of it") == (10, "ten, all of it") == after(10, "bad")
    assert kept.states[10].name == "AVAILABLE" and kept.states[11] == ("END", "it is bad")
    for _ in range(1000):
        kept.refresh()
    assert opened.count("11") == 6
    assert after(10, None) == (9, "nine") == after(12, "growing")
    assert after(2, None) == (12, "grown since")
    assert after(9, None) == after(12, None) == (12, "grown since")
