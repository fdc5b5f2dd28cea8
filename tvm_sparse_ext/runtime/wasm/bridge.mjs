// Runs a wasm artefact for Python's `WasmModel`, which describes the messages.
import { readSync, writeSync } from "node:fs";
import { load } from "./tvm-sparse.mjs";

const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float32: Float32Array,
  float64: Float64Array,
};

const chunk = Buffer.alloc(1 << 16);
let unread = chunk.subarray(0, 0);

/** Up to `count` bytes, which the next call may overwrite. It ends the process with the input. */
function take(count) {
  if (!unread.length) unread = chunk.subarray(0, readSync(0, chunk));
  if (!unread.length) process.exit();
  const taken = unread.subarray(0, count(unread));
  unread = unread.subarray(taken.length);
  return taken;
}

function receive() {
  let line = ""; // which is ASCII
  while (!line.endsWith("\n")) line += take((rest) => rest.indexOf(10) + 1 || rest.length);
  const [header, sizes] = JSON.parse(line);
  const parts = sizes.map((size) => {
    const part = new Uint8Array(size);
    for (let filled = 0, piece; filled < size; filled += piece.length) {
      part.set((piece = take(() => size - filled)), filled);
    }
    return part.buffer;
  });
  return { ...header, parts };
}

function send(header, arrays = []) {
  const parts = arrays.map((x) => new Uint8Array(x.buffer, x.byteOffset, x.byteLength));
  const line = `${JSON.stringify([header, parts.map((x) => x.length)])}\n`;
  const message = Buffer.concat([Buffer.from(line), ...parts]);
  for (let sent = 0; sent < message.length;) sent += writeSync(1, message, sent);
}

function inputOf(dtype, shape, parts) {
  if (dtype !== "string") return { data: new ARRAYS[dtype](parts.shift()), shape };
  const ends = Array.from(new BigInt64Array(parts.shift()), Number);
  const text = new Uint8Array(parts.shift());
  return { data: ends.map((end, i) => text.subarray(ends[i - 1] ?? 0, end)), shape };
}

function partsOf({ data }) {
  if (!Array.isArray(data)) return [data];
  const items = data.map((item) => Buffer.from(item));
  let end = 0;
  return [BigInt64Array.from(items, (item) => BigInt((end += item.length))), Buffer.concat(items)];
}

/** The seconds of a call, in runs of calls that are long enough to time. */
function durations(call, seconds) {
  const found = [];
  const deadline = performance.now() + 1000 * seconds;
  for (let count = 1; found.length < 3 || performance.now() < deadline;) {
    const start = performance.now();
    for (let i = 0; i < count; i++) call();
    const elapsed = performance.now() - start;
    if (elapsed < 0.1) count *= 2;
    else found.push(elapsed / 1000 / count);
  }
  return found;
}

function answer(model, { inputs, parts, seconds }) {
  const given = new Map(inputs.map(([name, dtype, shape]) => [name, inputOf(dtype, shape, parts)]));
  if (seconds) return send({ durations: durations(() => model.run(given), seconds) });
  const outputs = model.run(given);
  const names = model.signature.outputs.map(({ name }) => name);
  const shapes = Object.fromEntries(names.map((name) => [name, outputs[name].shape]));
  send(
    { shapes },
    names.flatMap((name) => partsOf(outputs[name])),
  );
}

const report = (error) => send({ error: error.name, message: error.message });

process.on("SIGINT", () => {}); // Python decides what Ctrl-C means
const model = await load(process.argv[2], { verify: false }).catch(report);
if (model) send({});
while (model) {
  const request = receive();
  try {
    answer(model, request);
  } catch (error) {
    report(error);
  }
}
