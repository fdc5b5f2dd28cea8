// For bench_wasm.py: times a wasm artefact beside TensorFlow.js. Arguments: a job's JSON file.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const job = JSON.parse(readFileSync(process.argv[2]));
const ROUNDS = 3;
const MILLISECONDS = 150;
const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int64: BigInt64Array,
  bool: Uint8Array,
};
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];
const mapped = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([k, x]) => [k, change(x)]));

// Strings come as Latin-1. Those that are ASCII are given as text, and records as bytes.
function tensorOf({ dtype, shape, values }) {
  if (dtype === "object") {
    return {
      data: values.map((x) => (/^[ -~]*$/.test(x) ? x : new Uint8Array(Buffer.from(x, "latin1")))),
      shape,
    };
  }
  return { data: ARRAYS[dtype].from(values, dtype === "int64" ? BigInt : Number), shape };
}

function nested({ data, shape }) {
  let lists = Array.from(data, (x) => (typeof x === "bigint" ? Number(x) : x));
  for (let axis = shape.length - 1; axis > 0; axis--) {
    const [items, length] = [lists, shape.slice(0, axis).reduce((a, b) => a * b)];
    lists = Array.from({ length }, (_, i) => items.slice(i * shape[axis], (i + 1) * shape[axis]));
  }
  return shape.length ? lists : lists[0];
}

/** The seconds of a call, in runs of calls that are long enough to time. */
async function block(call, inputs, isAsync) {
  const found = [];
  const deadline = performance.now() + MILLISECONDS;
  for (let count = 1, turn = 0; found.length < 3 || performance.now() < deadline;) {
    const start = performance.now();
    for (let i = 0; i < count; i++) {
      const result = call(inputs[turn++ % inputs.length]);
      if (isAsync) await result;
    }
    const elapsed = performance.now() - start;
    if (elapsed < 0.2) count *= 2;
    else found.push(elapsed / 1000 / count);
  }
  return found;
}

/** A function like `model.run`, which tries the cheaper `execute` first. */
async function inTensorFlowJs(tf, example) {
  const json = JSON.parse(readFileSync(`${job.tfjs}/model.json`));
  const [{ paths, weights }] = json.weightsManifest;
  const weightData = new Uint8Array(
    Buffer.concat(paths.map((x) => readFileSync(`${job.tfjs}/${x}`))),
  ).buffer;
  const model = await tf.loadGraphModel(
    tf.io.fromMemory({ ...json, weightSpecs: weights, weightData }),
  );
  const finish = (feed, result) => {
    const outputs = Object.values(result instanceof tf.Tensor ? [result] : result).map((x) =>
      x.dataSync(),
    );
    tf.dispose([feed, result]);
    return outputs;
  };
  const fed = (inputs) => mapped(inputs, ({ data, shape }) => tf.tensor(data, shape));
  const run = (inputs, feed = fed(inputs)) => finish(feed, model.execute(feed));
  const runLater = async (inputs, feed = fed(inputs)) =>
    finish(feed, await model.executeAsync(feed));
  try {
    return { outputs: run(example), call: run };
  } catch {
    return { outputs: await runLater(example), call: runLater, isAsync: true };
  }
}

const isNear = (a, b) =>
  a.length === b.length && [...a].every((x, i) => x == b[i] || Math.abs(x - Number(b[i])) < 1e-3);

const { load } = await import(`${job.folder}/tvm-sparse.mjs`);
const start = performance.now();
const model = await load(job.folder);
model.run(mapped(job.batches[0][0], tensorOf));
const report = { ready: (performance.now() - start) / 1000, times: [] };
let tf;
if (job.tfjs) {
  const require = createRequire(`${job.packages}/`);
  tf = require("@tensorflow/tfjs");
  require("@tensorflow/tfjs-backend-wasm");
  tf.enableProdMode();
}
for (const batch of job.batches) {
  const inputs = batch.map((x) => mapped(x, tensorOf));
  const lists = inputs.map((x) => mapped(x, nested));
  const run = (x) => model.run(x);
  const blocks = { typed: () => block(run, inputs), nested: () => block(run, lists) };
  const ours = Object.values(run(inputs[0]));
  // It has no int64.
  const narrowed = ({ data, shape }) => ({
    data: data instanceof BigInt64Array ? Int32Array.from(data, Number) : data,
    shape,
  });
  const narrow = inputs.map((x) => mapped(x, narrowed));
  for (const backend of tf ? ["wasm", "cpu"] : []) {
    await tf.setBackend(backend);
    const peer = await inTensorFlowJs(tf, narrow[0]).catch(() => null);
    if (peer && ours.every(({ data }) => peer.outputs.some((x) => isNear(x, data)))) {
      blocks[backend] = async () => (
        await tf.setBackend(backend),
        block(peer.call, narrow, peer.isAsync)
      );
    }
  }
  await blocks.typed(); // until the engine has optimised the code
  const times = mapped(blocks, () => []);
  for (let round = 0; round < ROUNDS; round++) {
    for (const name in blocks) times[name].push(...(await blocks[name]()));
  }
  report.times.push(mapped(times, median));
}
console.log(JSON.stringify(report));
