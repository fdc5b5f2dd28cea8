"""The wasm artefact: its loader in Node, the command, and a browser."""

import functools
import http.server
import json
import math
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import hypothesis
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from harness import (
    assert_close,
    assert_outputs,
    edit_manifest,
    forked_exit_code,
    needs_node,
    trace,
)
from hypothesis import strategies as st
from signature_model import IDS, expected, save_two_heads

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend.wasm import modules
from tvm_sparse_ext.tools.cli import main
from tvm_sparse_ext.tools.reference import reference_model

pytestmark = needs_node
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")

# `plain` makes outputs JSON, with each number spelled out so that none is rounded.
HELPERS = """
const spelled = (x) => (x instanceof Uint8Array ? [...x] : Object.is(x, -0) ? "-0" : String(x));
const plain = (outputs) => Object.fromEntries(
  Object.entries(outputs).map(([name, x]) => [name, [x.shape, Array.from(x.data, spelled)]]));
const outcome = (model, inputs) => {
  try { return plain(model.run(inputs)); } catch (error) { return `${error.name}: ${error.message}`; }
};
"""


def node(folder, script):
    """What the body of an async function gives, which sees the loader and `folder`."""
    code = f"""
        import assert from "node:assert";
        import {{ load }} from {json.dumps((folder / "tvm-sparse.mjs").as_uri())};
        const folder = {json.dumps(str(folder))};
        {HELPERS}
        console.log(JSON.stringify(await (async () => {{ {script} }})() ?? null));
    """
    result = subprocess.run(
        ["node", "--input-type=module"], input=code, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def as_arrays(outputs, signature):
    def array(spec, shape, items):
        if spec.dtype == "string":
            items = [x.encode() if isinstance(x, str) else bytes(x) for x in items]
            return np.array(items, object).reshape(shape)
        return np.array(
            list(map(float if "float" in spec.dtype else int, items)), spec.dtype
        ).reshape(shape)

    assert isinstance(outputs, dict), outputs
    return {spec.name: array(spec, *outputs[spec.name]) for spec in signature.outputs}


def literal(value):
    """Python's value as JavaScript would have it."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'[{json.dumps(k)}]: {literal(x)}' for k, x in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, bytes):
        return f"new Uint8Array({list(value)})"
    return f"{value}n" if type(value) is int and abs(value) >= 2**53 else json.dumps(value)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A folder, and the same model for this CPU. Each signature gives back what it is given."""
    folder = tmp_path_factory.mktemp("echo")
    specs = {dtype: tf.TensorSpec([None], dtype, "x") for dtype in DTYPES}
    specs |= {
        "matrix": tf.TensorSpec([None, 2], "int32", "x"),
        "column": tf.TensorSpec([None, 1], "string", "x"),
        "scalar": tf.TensorSpec([], "float32", "x"),
        "sparse": tf.SparseTensorSpec([None, None], "int64"),
        "sparse3": tf.SparseTensorSpec([None, None, None], "string"),
        "ragged": tf.RaggedTensorSpec([None, None, None], "int64"),
        "vectors": tf.RaggedTensorSpec([None, None, 2], "float32", 1, "int32"),
    }

    def parts(x):
        return {f"y{i}": y for i, y in enumerate(tf.nest.flatten(x, expand_composites=True))}

    functions = {key: tf.function(parts, [spec], autograph=False) for key, spec in specs.items()}
    tf.saved_model.save(tf.Module(), str(folder / "source"), functions)
    tse.compile(folder / "source", "wasm", signature="all").save(folder / "model")
    return folder / "model", tse.compile(folder / "source", signature="all")


DTYPES = "bool int8 uint8 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 string".split()
NAN, INF = float("nan"), float("inf")
CALLS = [
    *((dtype, {"x": x}) for dtype in DTYPES[:-1] for x in ([], [0, 1, True], [-1], [0.5], [2**31], ["1"], [None], 1)),
    *((dtype, {"x": [x]}) for dtype in DTYPES[5:7] for x in (2**53 + 1, -(2**63), 2**63, 2**64, -(2**40), 2.0**53)),
    *((dtype, {"x": [x]}) for dtype in DTYPES[5:-1] for x in (NAN, -INF)),
    *((dtype, {"x": [x]}) for dtype in DTYPES[7:-1] for x in (-0.0, 0.1, 65519.5, 65520.5, 1e60)),
    *(("string", {"x": x}) for x in ([], ["", "a\0", "é€😀" * 99, "\ufeffb", b"\xff"], [1], [None], "a", [["a"]])),
    *(("matrix", {"x": x}) for x in ([], [[1, 2]], [1, 2], [[1, 2], [3]], [[1, 2], 3], [[1, [2]]], [[1]])),
    *(("column", {"x": x}) for x in (["a", "b"], [["a"], [b"b"]], [])),
    *(("scalar", x) for x in ({"x": 2}, {"x": [2]}, {"x:0": 2}, {"x": 1, "x:0": 2}, {}, {"x": 1, "it's": 2})),
    *(("sparse", {"x": x}) for x in ([], [[]], [[3, 2**62], [], [4]], [1, 2], [["a"]], [[[1]]])),
    ("sparse", {"x": {"indices": [[0, 1]], "values": [5], "dense_shape": [1, 2]}}),
    ("sparse", {"x": [[0, 1]], "x_1": [5], "x_2": [1, 2]}),
    ("sparse", {"x": [[1]], "x_1": [5]}),
    ("sparse", {"x_1": [5]}),
    *(("sparse3", {"x": x}) for x in ([[["a"], ["b", "c"]], [], [[], ["d"]]], [["a"]])),
    *(("ragged", {"x": x}) for x in ([[[1], [2, 3]], [], [[]]], [], [[1]])),
    *(("vectors", {"x": x}) for x in ([[[1, 2], [3, 4]], []], [[]], [[[1]]])),
    ("scalar", {"__proto__": 1, "constructor": 2}),
    ("scalar", [1]),
]  # fmt: skip


def test_javascript_takes_and_refuses_what_python_does(echo):
    folder, native = echo
    script = "const { signatures } = await load(folder);"
    script += f"return {literal(list(map(list, CALLS)))}.map(([k, x]) => outcome(signatures[k], x))"
    differences = []
    for (key, inputs), found in zip(CALLS, node(folder, script), strict=True):
        model = native.signatures[key]
        try:
            outputs = model(inputs)
        except tse.InvalidInputError as error:
            if found != f"InvalidInputError: {error}":
                differences.append((key, inputs, found, str(error)))
        else:
            for name, array in as_arrays(found, model.signature).items():
                assert repr(array) == repr(outputs[name]), (key, inputs)
                assert array.dtype.kind in "fV" or array.tolist() == outputs[name].tolist()
    assert not differences, "\n".join(map(str, differences))


def test_forms_that_only_javascript_has(echo):
    node(
        echo[0],
        """
        const { signatures: models } = await load(new URL(`file://${folder}`));
        const same = (key, x, like) => assert.deepEqual(plain(models[key].run({ x })), plain(models[key].run({ x: like })));
        const refused = (key, x, message) => assert.match(outcome(models[key], { x }), message);
        for (const Kind of [Uint8Array, Int32Array, Float32Array, Float64Array])
          for (const key of ["int8", "int32", "int64", "float16", "float32"]) same(key, Kind.of(1, 100), [1, 100]);
        same("int32", BigInt64Array.of(-5n), [-5]);
        same("int64", BigInt64Array.of(9n, -(2n ** 63n)).subarray(1), [-(2n ** 63n)]);
        same("matrix", { data: Int32Array.of(1, 2, 3, 4), shape: [2, 2] }, [Int16Array.of(1, 2), [3, 4]]);
        same("sparse", [BigInt64Array.of(3n), new Int32Array(0)], [[3], []]);
        same("string", { data: ["a"], shape: [1] }, [Buffer.from("a")]);
        assert.deepEqual(plain(models.scalar.run(new Map([["x", 2]]))), { y0: [[], ["2"]] });
        refused("matrix", { data: [1, 2], shape: [2, 2] }, /'x' has the shape \\[2, 2\\], which its data/);
        refused("matrix", { data: [1, 2], shape: [-1, -2] }, /does not fit/);
        refused("matrix", { data: [], shape: [2 ** 40, 0] }, /must be int32\\[\\?, 2\\]/);
        refused("int64", Float32Array.of(2 ** 24), /as float32, which may have rounded it/);
        refused("int64", BigUint64Array.of(2n ** 63n), /does not fit int64/);
        refused("bool", Uint8Array.of(2), /does not fit bool/);
        refused("string", ["\\ud800"], /'x' must hold str or bytes/);
        refused("float32", new Array(2), /other than numbers/);
        refused("float64", new Array(2 ** 30), /memory limit/);
        const circle = []; circle.push(circle);
        refused("int32", circle, /not a rectangular array/);
        same("int32", Int32Array.of(7), [7]);
        """,
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_and_each_tie_between_two(echo, dtype):
    every = np.arange(2**16, dtype="uint16").view(dtype).astype("float32")
    finite = np.sort(every[np.isfinite(every)])
    ties = (finite[1:].astype("float64") + finite[:-1]).astype("float64") / 2
    ties = ties.astype("float32")
    values = np.concatenate([every, ties, np.nextafter(ties, INF), np.nextafter(ties, -INF)])
    key = np.dtype(dtype).name
    script = f"return outcome((await load(folder)).signatures.{key}, {{x: {json.dumps(values.tolist())}}})"
    found = np.float32(node(echo[0], script)["y0"][1])
    np.testing.assert_array_equal(found, values.astype(dtype).astype("float32"))


@pytest.fixture(scope="module")
def loaded_echo(echo):
    return tse.load(echo[0])


@hypothesis.given(
    st.lists(
        st.lists(st.lists(st.binary(max_size=40) | st.text(), max_size=3), max_size=3), max_size=3
    )
)
def test_any_strings_come_back(echo, loaded_echo, rows):
    assert_outputs(loaded_echo.signatures["sparse3"](x=rows), echo[1].signatures["sparse3"](x=rows))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_two_heads(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tse.compile(source, "wasm", signature="all").save(folder)
    return folder


def test_the_folder(saved, source, tmp_path, monkeypatch):
    kinds = sorted(path.name.partition("-")[0] + path.suffix for path in saved.iterdir())
    assert kinds == ["library.wasm"] * 2 + [
        "manifest.json.json",
        "runtime.wasm",
        "tvm.mjs",
        "tvm.mts",
        "weights.bin",
    ]
    monkeypatch.setenv("PATH", "")  # no linker, and no Node
    monkeypatch.setenv("TVM_SPARSE_CACHE_DIR", "")
    model = tse.compile(source, "wasm")
    model.save(tmp_path)
    with pytest.raises(tse.Error, match="needs Node.js"):
        model(ids=IDS)


def test_results_last_and_memory_stays_flat(saved, source):
    found = node(
        saved,
        f"""
        const model = await load(folder), {{ cvr }} = model.signatures;
        const first = model.run({{ ids: {IDS} }}), other = cvr.run({{ ids: {IDS} }});
        const rows = (count, id) => ({{ ids: {{ data: new Int32Array(2 * count).fill(id), shape: [count, 2] }} }});
        const sizes = [];
        for (let i = 0; i < 20000; i++) {{
          (i % 2 ? cvr : model).run(rows(i % 100 ? i % 50 : (i * 7919) % 50000, 1));
          if (i % 10 == 0) assert.match(outcome(model, rows(9, 1000)), /index 1000 is not in/);
          if (i % 5000 == 4999) sizes.push(model.memoryBytes);
        }}
        assert.deepEqual(model.run({{ ids: {IDS} }}), first);
        return [sizes, [...first.score.data], [...other.score.data]];
        """,
    )
    assert found[0][1] == found[0][-1] < 2**24
    for scores, key in zip(found[1:], ("serving_default", "cvr"), strict=True):
        assert_close(np.float32(scores), expected(source, key)["score"])


def test_requests_at_the_end_of_the_memory():
    def function(size):
        numbers = tf.cumsum(tf.range(size) % 3)
        return tf.gather(numbers, [size // 2, size - 1])

    model = tse.compile(trace(function, ([], "int64")), "wasm")
    for size in (3 * 10**7, 2**28, 2**32 + 3, 2**45, 9 * 10**7, 3, 12 * 10**7):
        if size >= 2**28:
            with pytest.raises(tse.InvalidInputError, match="memory limit"):
                model(x0=size)
        else:
            assert model(x0=size)["output_0"][1] == size


def test_a_loop_whose_tensor_grows():
    def function(count):
        def step(i, items):
            return i + 1, tf.concat([items, [i]], 0)

        shapes = [tf.TensorShape([]), tf.TensorShape([None])]
        return tf.while_loop(lambda i, _: i < count, step, [0, tf.zeros([0], "int32")], shapes)[1]

    model = tse.compile(trace(function, ([], "int32")), "wasm")
    assert_close(model(x0=50_000)["output_0"], np.arange(50_000, dtype="int32"))


def test_a_model_that_is_too_large(source, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "WASM_MEMORY", 1000)
    with pytest.raises(tse.Error, match='wasm has room for 1,000; tables="int8"'):
        tse.compile(source, "wasm")
    folder = shutil.copytree(saved, tmp_path / "model")
    edit_manifest(lambda manifest: manifest["weights"].update(bytes=2**31))(folder)
    assert "too large" in refusal(folder)


def test_a_stack_that_runs_out_harms_nothing(saved, source, tmp_path):
    """No model needs more than it has, so the test starts one call with next to none."""
    script = f"""
        const Global = WebAssembly.Global;
        let stack;
        WebAssembly.Global = function (...given) {{ return (stack = new Global(...given)); }};
        const model = await load(folder), ids = {IDS}, before = outcome(model, {{ ids }});
        stack.value = 16;
        assert.match(outcome(model, {{ ids }}), /RuntimeError.*out of bounds/);
        assert.deepEqual(outcome(model, {{ ids }}), before);
    """
    node(saved, script)


def refusal(folder, options="{}"):
    return node(
        folder,
        f"return load(folder, {options}).then(() => '', (x) => `${{x.name}}: ${{x.message}}`)",
    )


@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
@pytest.mark.parametrize("kind", ["library", "runtime", "weights", "manifest"])
def test_damaged_files_are_refused(saved, tmp_path, kind, damage):
    folder = shutil.copytree(saved, tmp_path / "model")
    path = next(folder.glob(f"{kind}*"))
    content = bytearray(path.read_bytes())
    content[0 if kind == "manifest" else len(content) // 2] ^= 1
    path.write_bytes(content if damage == "flip" else path.read_bytes()[:-64])
    if damage == "remove":
        path.unlink()
    assert refusal(folder).startswith(f"InvalidModelError: {folder} is ")
    assert bool(refusal(folder, "{verify: false}")) != ((kind, damage) == ("weights", "flip"))
    with pytest.raises(tse.InvalidModelError):
        tse.load(folder)


def test_other_artefacts_are_refused(saved, source, tmp_path):
    tse.compile(source).save(tmp_path)
    shutil.copy(saved / "tvm-sparse.mjs", tmp_path)
    assert "compile it with the target wasm" in refusal(tmp_path)
    tse.load(saved).save(tmp_path)
    assert not list(tmp_path.glob("*.so")) and refusal(tmp_path) == ""
    edit_manifest(lambda manifest: manifest["weights"].update(file="../weights"))(tmp_path)
    assert "names the file" in refusal(tmp_path)


def test_a_released_artefact(tmp_path):
    archive = Path(__file__).parent / "artefacts/format-2-wasm.tar.xz"
    subprocess.run(["tar", "xf", archive], cwd=tmp_path, check=True)
    outputs = tse.load(tmp_path / "model.tvm")(tags=[["a", "b"], ["unknown"]])
    assert outputs["pooled"].tolist() == [[2, 4], [4, 5]]
    assert outputs["tags"].tolist() == [b"a", b"b", b"unknown"]


@pytest.mark.parametrize("tables", ["float16", "int8"])
def test_narrow_tables(exported, tables):
    folder, workload = exported("safe_mean")
    ours, native = (tse.compile(folder, target, tables=tables) for target in ("wasm", "llvm"))
    assert sum(x.nbytes for x in ours._artefact.weights) <= 10000 * 16 * 2 + 1024
    assert_outputs(ours(workload.inputs(33)), native(workload.inputs(33)))


def test_names_stay_text_and_shapes_follow(tmp_path):
    name = "__proto__"
    function = tf.function(lambda x, y: {name: tf.squeeze(x), "</script>\n'": -y})
    concrete = function.get_concrete_function(tf.TensorSpec([None, 1]), tf.TensorSpec([None]))
    outputs = tse.compile(concrete, "wasm")(x=[[2]], y=[3])
    assert_outputs(outputs, {name: np.float32(2), "</script>\n'": np.float32([-3])})


def test_arithmetic_that_javascript_lends():
    special = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, INF, -INF, NAN])
    x, y = (axis.ravel() for axis in np.meshgrid(special, special))
    for dtype in ("float32", "float64"):
        function = trace(
            lambda a, b: [a**b, a % b, tf.atan2(a, b), tf.tan(a)], *[([None], dtype)] * 2
        )
        inputs = {"x0": x.astype(dtype), "x1": y.astype(dtype)}
        outputs = tse.compile(function, "wasm")(inputs).values()
        for ours, theirs in zip(outputs, function(*map(tf.constant, inputs.values())), strict=True):
            assert_close(ours, theirs.numpy())


def test_the_error_function_in_float64():
    x = np.append(np.linspace(-26, 26, 2001), [1e-300, -0.0, INF, -INF, NAN])
    outputs = tse.compile(
        trace(lambda x: [tf.math.erf(x), tf.math.erfc(x)], ([None], "float64")), "wasm"
    )(x0=x)
    for ours, function in zip(outputs.values(), (math.erf, math.erfc), strict=True):
        np.testing.assert_allclose(ours, list(map(function, x)), rtol=2e-13)


def test_a_function_that_the_loader_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(modules, "_IN_THE_LOADER", modules._IN_THE_LOADER - {"tanh"})
    with pytest.raises(tse.UnsupportedOpError, match="call tanh, which wasm lacks"):
        tse.compile(trace(tf.tanh, ([None], "float64")), "wasm")


def test_denormals_are_kept():
    """As docs/limits.md says."""
    model = tse.compile(trace(lambda x: [x * x, tf.exp(-1 / x)], ([None], "float32")), "wasm")
    assert [x.item() for x in model(x0=[2.0**-70]).values()] == [2.0**-140, 0]


def test_from_python(saved, source):
    model = tse.load(saved)
    assert forked_exit_code(lambda: model(ids=IDS)) == 0
    model._node._process.kill()
    with pytest.raises(tse.Error, match="Node ended"):
        model(ids=IDS)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_outputs(each(ids=IDS), expected(source))


def test_the_command(source, tmp_path, capfd):
    out, request = str(tmp_path / "model"), tmp_path / "in.json"
    request.write_text(json.dumps({"instances": IDS}))
    assert main(["compile", str(source), "--target", "wasm", "-o", out]) == 0
    assert main(["verify", out, "--reference", str(source)]) == 0
    assert main(["bench", str(source), "--target", "wasm"]) == 0
    assert main(["inspect", out]) == 0 and "wasm32" in capfd.readouterr().out
    assert main(["run", out, "--inputs", str(request)]) == 0
    scores = np.float32(json.loads(capfd.readouterr().out)["outputs"]["score"])
    assert_close(scores, expected(source)["score"])


def in_browser(folder, script):
    """What the body of an async function gives in a page of the folder."""
    (folder / "test.html").write_text(
        f"""<meta charset="utf-8"><body><script type="module">{HELPERS}
        const result = await (async () => {{ {script} }})().catch(String);
        fetch("/result", {{ method: "POST", body: JSON.stringify(result) }});</script>""",
        "utf-8",
    )
    results = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(410)

    handler = functools.partial(Handler, directory=folder)
    flags = "headless disable-gpu disable-quic no-first-run no-proxy-server disable-sync"
    flags += " disable-background-networking disable-component-update"
    flags += " no-sandbox" * (os.geteuid() == 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [
            CHROMIUM,
            *(f"--{x}" for x in flags.split()),
            f"--user-data-dir={folder}/profile",
        ]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        url = f"http://127.0.0.1:{server.server_port}/test.html"
        with subprocess.Popen([*command, url], start_new_session=True) as browser:
            try:
                return results.get(timeout=120)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()


@needs_chromium
def test_models_in_a_page_and_a_worker(exported, tmp_path):
    calls, wanted = [], []
    for name in ("dlrm", "tf_example", "ctc_roundtrip"):
        source, workload = exported(name)
        model, inputs = tse.compile(source, "wasm"), workload.inputs(5)
        model.save(tmp_path / name)
        tensors = {
            k: {"data": x.ravel().tolist(), "shape": list(x.shape)} for k, x in inputs.items()
        }
        calls.append([name, tensors])
        wanted.append((model.signature, reference_model(source, model.signature)(inputs)))
    (tmp_path / "calls.mjs").write_text(
        f"""import {{ load }} from "./dlrm/tvm-sparse.mjs"; {HELPERS}
        export const results = await Promise.all(
          {literal(calls)}.map(async ([name, inputs]) => outcome(await load(`./${{name}}`), inputs)));
        results.push(await load("./absent").catch(String), (await load()).signature.name);
        if (!globalThis.document) postMessage(results);"""
    )
    script = """
        const worker = new Worker("./calls.mjs", { type: "module" });
        const there = new Promise((done) => (worker.onmessage = (event) => done(event.data)));
        return [(await import("./calls.mjs")).results, await there];
    """
    here, there = in_browser(tmp_path, script)
    assert here == there and "HTTP 404" in here[3] and here[4] == "serving_default"
    for found, (signature, outputs) in zip(here, wanted, strict=False):
        assert_outputs(as_arrays(found, signature), outputs)


@needs_chromium
def test_the_example_page(tmp_path):
    build = Path(__file__).parents[2] / "examples/browser/build.py"
    subprocess.run([sys.executable, build, tmp_path], check=True)
    script = """
        const frame = document.body.appendChild(document.createElement("iframe"));
        frame.src = "index.html";
        while (!frame.contentDocument?.querySelector("li")) await new Promise((x) => setTimeout(x, 10));
        const page = frame.contentDocument, query = page.getElementById("query");
        return ["PySpark SparkFiles", "<zzzz>"].map((value) => {
          Object.assign(query, { value }).dispatchEvent(new Event("input"));
          return [page.querySelector("li span")?.textContent, page.getElementById("status").textContent];
        });
    """
    found, nothing = in_browser(tmp_path, script)
    assert found[0] == "Scoring tables: Spark" and found[1].endswith(" µs.")
    assert nothing[0] is None and nothing[1].startswith("No section")
