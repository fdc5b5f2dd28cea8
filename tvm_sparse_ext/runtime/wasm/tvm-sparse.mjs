// Loads and runs a model that tvm_sparse_ext has compiled for wasm: in a page, a worker or Node.
// tvm-sparse.d.mts documents the interface. The messages are those that Python gives.

export class InvalidInputError extends Error {
  name = "InvalidInputError";
}

export class InvalidModelError extends Error {
  name = "InvalidModelError";
}

const FORMAT_VERSION = 2;
const MODULE_VERSION = 1;
const OUT_OF_MEMORY = "these inputs need a tensor over the model's memory limit, or the machine's";
const ON_CONSTANTS = "(fed by constants alone)";

// ---- Memory

const PAGE = 1 << 16;
const MOST_BYTES = 2 ** 31 - PAGE;
const STACK_BYTES = 1 << 20;
const SLOT_BYTES = 24; // its address, its capacity and a spare word

const aligned = (size) => Math.ceil(size / 64) * 64;

/**
 * One memory for all of a model's signatures. The stack comes first, so that it would run out of
 * the memory and not into anything. Then come the weights and each signature's data and frame, then
 * the slots that hold tensors from call to call, and above those the kernels' scratch.
 */
class Heap {
  constructor() {
    this.memory = new WebAssembly.Memory({
      initial: STACK_BYTES / PAGE,
      maximum: MOST_BYTES / PAGE,
    });
    this.stack = new WebAssembly.Global({ value: "i32", mutable: true }, STACK_BYTES);
    this.top = this.firstSlot = STACK_BYTES;
    this.abandoned = 0;
    this.slotTables = [];
    this.makeViews();
  }

  /** Growing detaches the earlier ones, so none may be kept across `take`. */
  makeViews() {
    const { buffer } = this.memory;
    this.size = buffer.byteLength;
    this.bytes = new Uint8Array(buffer);
    this.words = new Int32Array(buffer);
    this.views = ARRAYS.map((Kind) => new Kind(buffer));
  }

  /** The address of new memory, or 0 if there is none. */
  take(size) {
    const address = this.top;
    const end = address + aligned(size + 1);
    if (size < 0 || end > MOST_BYTES) return 0;
    if (end > this.size) {
      try {
        this.memory.grow(Math.ceil((end - this.size) / PAGE));
      } catch {
        return 0;
      }
      this.makeViews();
    }
    this.top = end;
    return address;
  }

  /** Gives a slot memory for more than `size` bytes, and that address, or 0. */
  grow(slot, size) {
    const earlier = this.words[(slot >> 2) + 2];
    const ample = Math.max(size, Math.min(2 * earlier, size + 2 ** 26));
    const address = size < 0 ? 0 : this.take(ample) || this.take(size);
    if (address) {
      this.abandoned += earlier;
      this.words[slot >> 2] = address;
      this.words[(slot >> 2) + 2] = this.top - address;
    }
    return address;
  }

  reserve(slot, size) {
    const fits = size < this.words[(slot >> 2) + 2];
    const address = fits ? this.words[slot >> 2] : this.grow(slot, size);
    if (!address) throw new InvalidInputError(OUT_OF_MEMORY);
    return address;
  }

  /** Between calls no slot holds anything, so this is all the collecting that is needed. */
  emptySlots() {
    for (const [start, end] of this.slotTables) this.bytes.fill(0, start, end);
    this.top = this.firstSlot;
    this.abandoned = 0;
  }

  word(address) {
    return (this.words[address >> 2] >>> 0) + this.words[(address >> 2) + 1] * 2 ** 32;
  }

  setWord(address, value) {
    this.words[address >> 2] = value; // which keeps the low half
    this.words[(address >> 2) + 1] = Math.floor(value / 2 ** 32);
  }

  text(address) {
    return LENIENT.decode(this.bytes.subarray(address, this.bytes.indexOf(0, address)));
  }
}

// ---- Element types

const ARRAYS = [];

function elementType(Kind, more) {
  const view = ARRAYS.includes(Kind) ? ARRAYS.indexOf(Kind) : ARRAYS.push(Kind) - 1;
  return { Kind, view, size: Kind.BYTES_PER_ELEMENT, least: 0, most: 0, write: null, ...more };
}

const integer = (Kind, least, most) => elementType(Kind, { least, most, write: writeIntegers });
const float = (Kind, most) => elementType(Kind, { most, write: writeFloats });
const half = (fraction, most) => elementType(Uint16Array, { fraction, most, write: writeHalves });

// For a float, `most` is the least that rounds to infinity.
const TYPES = {
  bool: integer(Uint8Array, 0, 1),
  int8: integer(Int8Array, -128, 127),
  int16: integer(Int16Array, -32768, 32767),
  int32: integer(Int32Array, -(2 ** 31), 2 ** 31 - 1),
  uint8: integer(Uint8Array, 0, 255),
  uint16: integer(Uint16Array, 0, 65535),
  uint32: integer(Uint32Array, 0, 2 ** 32 - 1),
  int64: elementType(BigInt64Array, { least: -Infinity, write: writeLongs }),
  uint64: elementType(BigUint64Array, { write: writeLongs }),
  float16: half(10, 65520),
  bfloat16: half(7, 2 ** 128 - 2 ** 119),
  float32: float(Float32Array, 2 ** 128 - 2 ** 103),
  float64: float(Float64Array, Infinity),
  string: elementType(BigInt64Array, { write: writeStrings }), // where each one ends
};

/** The bits of the nearest 16-bit float that has `fraction` bits after its point. */
function halfBits(value, fraction) {
  const sign = value < 0 || Object.is(value, -0) ? 0x8000 : 0;
  const size = Math.abs(value);
  if (!(size < Infinity)) return sign | (size ? 0x8000 - 2 ** fraction : 0x7fff);
  const least = 2 - 2 ** (14 - fraction);
  let exponent = Math.max(Math.floor(Math.log2(size)), least);
  if (exponent > least && size < 2 ** exponent) exponent--; // the logarithm has rounded up
  const steps = size * 2 ** (fraction - exponent);
  const rounded = steps + 2 ** 52 - 2 ** 52; // ties go to even
  return sign | ((exponent - least) * 2 ** fraction + rounded);
}

function halfValue(bits, fraction) {
  const exponent = (bits & 0x7fff) >> fraction;
  const steps = bits & (2 ** fraction - 1);
  const sign = bits & 0x8000 ? -1 : 1;
  if (exponent === 0x7fff >> fraction) return steps ? NaN : sign * Infinity;
  const scale = 2 ** (Math.max(exponent, 1) + 1 - 2 ** (14 - fraction) - fraction);
  return sign * (exponent ? steps + 2 ** fraction : steps) * scale;
}

// ---- Messages

function quoted(name) {
  const text = JSON.stringify(name).slice(1, -1).replaceAll('\\"', '"');
  return text.includes("'") && !text.includes('"')
    ? `"${text}"`
    : `'${text.replaceAll("'", "\\'")}'`;
}

const listed = (names) => names.map(quoted).join(", ");
const named = (names) =>
  names.length > 1 ? `inputs ${listed(names)} are` : `input ${listed(names)} is`;
const described = ({ dtype, shape }) => `${dtype}[${shape.map((size) => size ?? "?").join(", ")}]`;
const SPELLED = { NaN: "nan", Infinity: "inf", "-Infinity": "-inf" };

function refuse(input, problem) {
  throw new InvalidInputError(`input ${quoted(input.name)} ${problem}`);
}

const refuseRagged = (input) => refuse(input, "is not a rectangular array");

function refuseValue(input, value) {
  refuse(input, `holds ${SPELLED[value] ?? value}, which does not fit ${input.dtype}`);
}

// ---- Writing elements. Each function writes `items` from the element number `at` of the memory.

const isList = (value) => Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);

function asNumber(input, value) {
  if (typeof value === "boolean" || typeof value === "bigint") return Number(value);
  if (isList(value)) refuseRagged(input);
  refuse(input, `must be ${described(input)}, but holds other than numbers`);
}

function writeFloats(input, heap, items, at) {
  const { view, most } = input.type;
  const target = heap.views[view];
  for (let i = 0; i < items.length; i++) {
    const value = typeof items[i] === "number" ? items[i] : asNumber(input, items[i]);
    if (Math.abs(value) >= most && Math.abs(value) < Infinity) refuseValue(input, value);
    target[at + i] = value;
  }
}

function writeHalves(input, heap, items, at) {
  const { view, most, fraction } = input.type;
  for (let i = 0; i < items.length; i++) {
    const value = typeof items[i] === "number" ? items[i] : asNumber(input, items[i]);
    if (Math.abs(value) >= most && Math.abs(value) < Infinity) refuseValue(input, value);
    heap.views[view][at + i] = halfBits(value, fraction);
  }
}

/** Refuses a float so large that it stands for several integers, as the id may be another. */
function requireExact(input, items, value) {
  const isNarrow = items instanceof Float32Array;
  if (Math.abs(value) >= 2 ** (isNarrow ? 24 : 53)) {
    const advice = "which may have rounded it; give it as an integer";
    refuse(input, `holds ${value}.0 as float${isNarrow ? 32 : 64}, ${advice}`);
  }
}

function writeIntegers(input, heap, items, at) {
  const { view, least, most } = input.type;
  const target = heap.views[view];
  for (let i = 0; i < items.length; i++) {
    const value = typeof items[i] === "number" ? items[i] : asNumber(input, items[i]);
    if (!(value >= least && value <= most && Number.isInteger(value))) refuseValue(input, items[i]);
    if (Math.abs(value) >= 2 ** 24) requireExact(input, items, value);
    target[at + i] = value;
  }
}

function writeLongs(input, heap, items, at) {
  const { view, least } = input.type;
  const { words } = heap;
  for (let i = 0; i < items.length; i++) {
    let value = items[i];
    if (typeof value === "bigint") {
      heap.views[view][at + i] = value;
      if (heap.views[view][at + i] !== value) refuseValue(input, value);
      continue;
    }
    if (typeof value !== "number") value = asNumber(input, value);
    if (value >= 0 && value < 2 ** 24 && (value | 0) === value) {
      words[2 * (at + i)] = value;
      words[2 * (at + i) + 1] = 0;
      continue;
    }
    if (!Number.isInteger(value) || value < least || Math.abs(value) >= 2 ** 64)
      refuseValue(input, value);
    requireExact(input, items, value);
    heap.setWord(8 * (at + i), value);
  }
}

const ENCODER = new TextEncoder();
const LENIENT = new TextDecoder();
const STRICT = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
const SHORT_TEXT = 32; // below this, a loop is quicker than a call to the encoder or decoder
const PYTHON_TYPES = { number: "int", bigint: "int", boolean: "bool", object: "dict" };

/** Makes the input's text long enough for `count` more bytes, and gives the address of those. */
function roomForText(input, heap, count) {
  const earlier = heap.words[input.textSlot >> 2];
  const address = heap.reserve(input.textSlot, input.textLength + count);
  if (address !== earlier) heap.bytes.copyWithin(address, earlier, earlier + input.textLength);
  return address + input.textLength;
}

function writeText(input, heap, text) {
  if (text.length < SHORT_TEXT) {
    const address = roomForText(input, heap, text.length);
    const { bytes } = heap;
    let i = 0;
    for (; i < text.length && text.charCodeAt(i) < 128; i++)
      bytes[address + i] = text.charCodeAt(i);
    if (i === text.length) return i;
  }
  const address = roomForText(input, heap, 3 * text.length);
  const { written } = ENCODER.encodeInto(
    text,
    heap.bytes.subarray(address, address + 3 * text.length),
  );
  if (written > text.length && /\p{Surrogate}/u.test(text)) {
    refuse(input, "must hold str or bytes, but has half of a surrogate pair");
  }
  return written;
}

function writeStrings(input, heap, items, at) {
  for (let i = 0; i < items.length; i++) {
    const item = items[i];
    if (typeof item === "string") {
      input.textLength += writeText(input, heap, item);
    } else if (item instanceof Uint8Array) {
      const address = roomForText(input, heap, item.length);
      heap.bytes.set(item, address);
      input.textLength += item.length;
    } else {
      const isFloat = typeof item === "number" && !Number.isInteger(item);
      let kind = isFloat ? "float" : (PYTHON_TYPES[typeof item] ?? typeof item);
      if (item == null || isList(item)) kind = item == null ? "NoneType" : "list";
      refuse(input, `must hold str or bytes, but has a value of type ${kind}`);
    }
    heap.setWord(8 * (at + i), input.textLength);
  }
}

// ---- Inputs

const MOST_AXES = 64;
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);

/** A flat input, and where the frame has its address and sizes. */
class Input {
  constructor(spec, heap, place, slot, hasAnyRank) {
    this.name = spec.name;
    this.dtype = spec.dtype;
    this.shape = spec.shape;
    this.type = TYPES[spec.dtype];
    this.isText = spec.dtype === "string";
    // Arrays of these hold nothing that does not fit.
    this.Exact = this.isText || this.type.fraction || spec.dtype === "bool" ? null : this.type.Kind;
    this.heap = heap;
    this.place = place;
    this.slot = slot;
    this.textSlot = slot + SLOT_BYTES;
    this.textLength = 0;
    this.hasAnyRank = hasAnyRank;
    this.givenShape = [];
  }

  isRow(value) {
    return isList(value) && !(this.isText && value instanceof Uint8Array);
  }

  /** Gives it this shape and memory, and returns the number of its first element. */
  begin(given) {
    const { heap, place, shape: own } = this;
    let shape = (this.givenShape = given);
    if (this.hasAnyRank) {
      shape = [product(given)];
    } else if (given.length === 1 && own.length > 1) {
      // An empty list cannot show its other sizes, and a column does for a matrix that has one.
      const inner = own.slice(1).map((size) => size ?? 0);
      if (!given[0] || inner.every((size) => size === 1)) shape = [given[0], ...inner];
    }
    let count = 1;
    let fits = shape.length === own.length;
    for (let axis = 0; fits && axis < own.length; axis++) {
      fits = own[axis] === null || own[axis] === shape[axis];
      heap.setWord(place + 8 * (axis + 1), shape[axis]);
      count *= shape[axis];
    }
    if (!fits) refuse(this, `must be ${described(this)}, not [${shape.join(", ")}]`);
    const address = heap.reserve(this.slot, count * this.type.size);
    heap.words[place >> 2] = address;
    this.textLength = 0;
    return address / this.type.size;
  }

  write(items, at) {
    if (items.constructor === this.Exact) this.heap.views[this.type.view].set(items, at);
    else this.type.write(this, this.heap, items, at);
  }

  /** Strings are a second tensor too, of their bytes. */
  end() {
    if (!this.isText) return;
    const place = this.place + 8 * (this.shape.length + 1);
    this.heap.setWord(place, roomForText(this, this.heap, 0) - this.textLength);
    this.heap.setWord(place + 8, this.textLength);
  }

  read(value) {
    if (this.isRow(value)) {
      const shape = [];
      for (let row = value; this.isRow(row); row = row[0]) {
        if (shape.push(row.length) > MOST_AXES) refuseRagged(this);
      }
      this.writeNested(value, shape, 0, this.begin(shape));
    } else if (value?.data !== undefined) {
      const { data, shape } = value;
      const isShape = Array.isArray(shape) && shape.every((n) => Number.isSafeInteger(n) && n >= 0);
      if (!isShape || !this.isRow(data) || product(shape) !== data.length) {
        refuse(this, `has the shape [${[shape].flat().join(", ")}], which its data does not fit`);
      }
      this.write(data, this.begin(shape));
    } else {
      this.write([value], this.begin([]));
    }
    this.end();
  }

  writeNested(rows, shape, axis, at) {
    if (!this.isRow(rows) || rows.length !== shape[axis]) refuseRagged(this);
    if (axis === shape.length - 1) {
      this.write(rows, at);
      return at + rows.length;
    }
    for (let i = 0; i < rows.length; i++) at = this.writeNested(rows[i], shape, axis + 1, at);
    return at;
  }

  /** Makes it the items of these rows, end to end. */
  readJoined(rows, count) {
    const isPlain = this.shape.length === 1 && !this.isRow(rows[0]?.[0]);
    if (!isPlain) return this.read(rows.flatMap((row) => [...row]));
    let at = this.begin([count]);
    for (const row of rows) {
      this.write(row, at);
      at += row.length;
    }
    this.end();
  }
}

/** A sparse or ragged input. A part that the model does not use is undefined. */
class Whole {
  constructor(composite, parts) {
    this.name = composite.name;
    this.kind = composite.kind;
    this.partNames = composite.parts;
    this.parts = parts;
    this.isSparse = composite.kind === "sparse";
    this.values = parts[this.isSparse ? 1 : 0];
    this.rank = this.isSparse ? (parts[0]?.shape[1] ?? 2) : parts.length;
  }

  read(value) {
    if (this.isSparse && value?.indices !== undefined) {
      const given = [value.indices, value.values, value.dense_shape];
      return this.parts.forEach((part, i) => part?.read(given[i]));
    }
    // For each axis, all the lists along it.
    const levels = [[value]];
    let count = 0;
    for (let axis = 0; axis < this.rank; axis++) {
      count = 0;
      for (const list of levels[axis]) count += this.checked(list).length;
      if (axis + 1 < this.rank) levels.push(axis ? levels[axis].flatMap((x) => [...x]) : value);
    }
    this.values?.readJoined(levels.at(-1), count);
    if (this.isSparse) this.writeIndices(levels, count);
    else levels.slice(1).forEach((lists, i) => this.writeSplits(this.parts[i + 1], lists));
  }

  checked(list) {
    if (this.values ? this.values.isRow(list) : isList(list)) return list;
    const whole = `as lists nested ${Math.max(this.rank, 2)} deep or a ${this.kind} tensor`;
    refuse(this, `is ${this.kind}: give it whole, ${whole}, or give ${this.partNames.join(", ")}`);
  }

  writeSplits(part, lists) {
    const splits = [0];
    for (let i = 0; i < lists.length; i++) splits.push(splits[i] + lists[i].length);
    part?.read(splits);
  }

  /** Each list's items go to its first columns. */
  writeIndices(levels, count) {
    const [indices, , denseShape] = this.parts;
    const { rank } = this;
    denseShape?.read(levels.map((lists) => lists.reduce((most, x) => Math.max(most, x.length), 0)));
    if (!indices) return;
    let at = 2 * indices.begin([count, rank]);
    const { words } = indices.heap;
    const place = new Array(rank).fill(0);
    const visit = (list, axis) => {
      for (let i = 0; i < list.length; i++) {
        place[axis] = i;
        if (axis + 1 < rank) {
          visit(list[i], axis + 1);
          continue;
        }
        for (let k = 0; k < rank; k++) {
          words[at++] = place[k];
          words[at++] = 0;
        }
      }
    };
    visit(levels[0][0], 0);
  }
}

const bare = (name) => (name.endsWith(":0") ? name.slice(0, -2) : name);

/** For each key that a caller gives, what reads its value, or undefined if it is unused. */
function readersFor(keys, signature, inputs) {
  const { composites, unused } = signature;
  const flat = signature.inputs.map(({ name }) => name);
  const known = [...flat, ...unused, ...composites.map(({ name }) => name)];
  const spelled = new Map([...known.map((x) => [bare(x), x]), ...known.map((x) => [x, x])]);
  const names = keys.map((key) => spelled.get(key) ?? spelled.get(bare(key)) ?? key);
  const given = new Set(names);
  const fail = (which, problem) => {
    if (which.length) throw new InvalidInputError(`${named(which)} ${problem}`);
  };
  if (given.size < names.length) {
    fail(
      names.filter((x, i) => names.indexOf(x) < i).map(bare),
      "given twice, with and without ':0'",
    );
  }
  // A composite's name may be a flat name too: that of its own first part, or of another's.
  const isComplete = ({ parts }) => parts.every((x) => given.has(x) || unused.includes(x));
  const isPart = (name) => composites.some((x) => x.parts.includes(name) && isComplete(x));
  const wholes = new Map(
    composites.filter((x) => given.has(x.name) && !isPart(x.name)).map((x) => [x.name, x]),
  );
  const parts = new Set([...wholes.values()].flatMap((x) => x.parts));
  const alone = names.filter((x) => !wholes.has(x));
  fail(alone.filter((x) => parts.has(x)).sort(), "given both alone and as part of a whole tensor");
  const takes = `; the model takes ${listed(flat)}`;
  fail(
    alone.filter((x) => !flat.includes(x) && !unused.includes(x)),
    `unknown${takes}`,
  );
  fail(
    [...inputs.keys()].filter((x) => !parts.has(x) && !alone.includes(x)),
    `missing${takes}`,
  );
  return names.map((name) => {
    const whole = wholes.get(name);
    if (!whole) return inputs.get(name);
    const own = whole.parts.map((part) => inputs.get(part));
    return new Whole(whole, own);
  });
}

// ---- Outputs

function readString(bytes, start, end) {
  if (end - start < SHORT_TEXT) {
    let text = "";
    let i = start;
    for (; i < end && bytes[i] < 128; i++) text += String.fromCharCode(bytes[i]);
    if (i === end) return text;
  }
  try {
    return STRICT.decode(bytes.subarray(start, end));
  } catch {
    return bytes.slice(start, end);
  }
}

function readOutput(heap, { type, rank, place, squeezed, shapedLike }) {
  const shape = [];
  let count = 1;
  for (let axis = 0; axis < rank; axis++) {
    const size = heap.word(place + 8 * (axis + 1));
    if (size !== 1 || !squeezed.includes(axis)) shape.push(size);
    count *= size;
  }
  const address = heap.words[place >> 2];
  let data;
  if (type === TYPES.string) {
    const text = heap.words[(place >> 2) + 2 * (rank + 1)];
    const end = (i) => text + (i < 0 ? 0 : heap.word(address + 8 * i));
    data = Array.from({ length: count }, (_, i) => readString(heap.bytes, end(i - 1), end(i)));
  } else {
    data = heap.views[type.view].slice(address / type.size, address / type.size + count);
    if (type.fraction) data = Float32Array.from(data, (bits) => halfValue(bits, type.fraction));
  }
  return { data, shape: shapedLike ? [...shapedLike.givenShape] : shape };
}

// ---- Running

/** By a series near 0, where that has no cancellation. */
function erf(x) {
  if (!(Math.abs(x) < 1.5)) return Math.sign(x) * (1 - erfc(Math.abs(x)));
  let sum = 1;
  for (let n = 40; n > 0; n--) sum = 1 + (sum * 2 * x * x) / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * x * Math.exp(-x * x) * sum;
}

/** By a continued fraction in the tail. */
function erfc(x) {
  if (x < 1.5) return 1 - erf(x);
  let fraction = x;
  for (let n = 150; n > 0; n--) fraction = x + n / 2 / fraction;
  return Math.exp(-x * x) / Math.sqrt(Math.PI) / fraction;
}

// What kernels take from C's library beside what `Math` has. C's `pow` differs in two cases.
const MATH = {
  erf,
  erfc,
  fmod: (a, b) => a % b,
  pow: (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Infinity) ? 1 : a ** b),
  __truncdfhf2: (x) => halfBits(Math.abs(x) >= TYPES.float16.most ? x * Infinity : x, 10),
};

/** A name with `f` after it is the same function in float32. */
function mathFunction(name) {
  return [name, name.slice(0, -1)].map((x) => MATH[x] ?? Math[x]).find(Boolean);
}

/** Lays out a module's data, and gives the exports of an instance. */
async function instantiate(heap, module, services = {}) {
  const [data] = WebAssembly.Module.customSections(module, "tse.data");
  const base = takeOrRefuse(heap, data.byteLength);
  heap.bytes.set(new Uint8Array(data), base);
  for (const offset of descriptionOf(module).pointers) heap.words[(base + offset) >> 2] += base;
  const env = {
    __linear_memory: heap.memory,
    __stack_pointer: heap.stack,
    __memory_base: base,
    ...services,
  };
  for (const { name } of WebAssembly.Module.imports(module)) env[name] ??= mathFunction(name);
  return (await WebAssembly.instantiate(module, { env })).exports;
}

function descriptionOf(module) {
  const [text] = WebAssembly.Module.customSections(module, "tse.description");
  const description = JSON.parse(LENIENT.decode(text));
  if (description.version !== MODULE_VERSION) {
    throw new InvalidModelError(
      "the model is from another release; use the tvm-sparse.mjs that came with it",
    );
  }
  return description;
}

function takeOrRefuse(heap, size) {
  const address = heap.take(size);
  if (!address)
    throw new InvalidModelError(`the model is too large: there is no memory for ${size} bytes`);
  return address;
}

class Model {
  #heap;
  #main;
  #message = null;
  #inputs = new Map();
  #outputs;
  #keys = null;
  #readers;

  get memoryBytes() {
    return this.#heap.size;
  }

  static async start(heap, module, weights, signatures) {
    const model = new Model();
    const description = descriptionOf(module);
    model.signature = description.signature;
    model.signatures = signatures;
    model.#heap = heap;
    const { main } = await instantiate(heap, module, {
      grow: (slot, size) => (heap.grow(slot, size) ? 0 : -1),
      takeScratch: (size) => heap.take(size),
      freeScratch: (address) => void (heap.top = address), // kernels free in reverse order
      raise(parts, count) {
        const part = (_, i) => heap.text(heap.words[(parts >> 2) + 2 * i]);
        model.#message = Array.from({ length: count }, part).join("");
      },
    });
    const { weight_offsets: offsets } = description;
    const table = takeOrRefuse(heap, 8 * offsets.length);
    offsets.forEach((offset, i) => heap.setWord(table + 8 * i, weights + offset));
    model.#main = main.bind(null, BigInt(model.#layOut(description)), BigInt(table));
    return model;
  }

  /** Gives the address of the frame. Before it lie the program's slots, and two for each input. */
  #layOut({ signature, slot_count, frame_words, input_places, output_places }) {
    const heap = this.#heap;
    const used = signature.inputs.filter(({ name }) => !signature.unused.includes(name));
    const slotBytes = SLOT_BYTES * (2 * used.length + slot_count);
    const slots = takeOrRefuse(heap, slotBytes + 8 * frame_words);
    const frame = slots + slotBytes;
    heap.slotTables.push([slots, frame]);
    const placeOf = (places, { dtype }) =>
      frame + 8 * places.splice(0, dtype === "string" ? 2 : 1)[0];
    const [squeezed, shapedLike] = [signature.squeezed, signature.shaped_like].map(
      (x) => new Map(Object.entries(x)),
    );
    used.forEach((spec, i) => {
      const hasAnyRank = [...shapedLike.values()].includes(spec.name);
      const slot = slots + 2 * SLOT_BYTES * i;
      this.#inputs.set(
        spec.name,
        new Input(spec, heap, placeOf(input_places, spec), slot, hasAnyRank),
      );
    });
    this.#outputs = signature.outputs.map((spec) => ({
      name: spec.name,
      type: TYPES[spec.dtype],
      rank: spec.shape.length,
      place: placeOf(output_places, spec),
      squeezed: squeezed.get(spec.name) ?? [],
      shapedLike: this.#inputs.get(shapedLike.get(spec.name)),
    }));
    return frame;
  }

  run(inputs) {
    const heap = this.#heap;
    if (inputs === null || typeof inputs !== "object" || isList(inputs)) {
      throw new InvalidInputError(
        `inputs go by name, in a mapping, not a ${isList(inputs) ? "list" : typeof inputs}`,
      );
    }
    if (2 * heap.abandoned > heap.top - heap.firstSlot) heap.emptySlots();
    const wasEmpty = heap.top === heap.firstSlot;
    try {
      return this.#attempt(inputs);
    } catch (error) {
      if (error.message !== OUT_OF_MEMORY) throw error;
      heap.emptySlots(); // earlier calls may have held what this one lacked
      if (wasEmpty) throw error;
      return this.run(inputs);
    }
  }

  #attempt(inputs) {
    const heap = this.#heap;
    const isMap = inputs instanceof Map;
    const keys = isMap ? [...inputs.keys()] : Object.keys(inputs);
    if (keys.length !== this.#keys?.length || keys.some((key, i) => key !== this.#keys[i])) {
      this.#readers = readersFor(keys, this.signature, this.#inputs);
      this.#keys = keys;
    }
    for (let i = 0; i < keys.length; i++) {
      this.#readers[i]?.read(isMap ? inputs.get(keys[i]) : inputs[keys[i]]);
    }
    this.#call();
    const outputs = {};
    for (const output of this.#outputs) {
      const value = readOutput(heap, output);
      if (output.name !== "__proto__") outputs[output.name] = value;
      else Object.defineProperty(outputs, output.name, { value, enumerable: true });
    }
    return outputs;
  }

  #call() {
    this.#message = OUT_OF_MEMORY; // the one failure that kernels do not name
    let isFine = false;
    try {
      isFine = this.#main() === 0;
    } finally {
      if (!isFine) {
        // After a trap nothing has been given back.
        this.#heap.stack.value = STACK_BYTES;
        this.#heap.emptySlots();
      }
    }
    if (isFine) return;
    throw new (this.#message.includes(ON_CONSTANTS) ? InvalidModelError : InvalidInputError)(
      this.#message,
    );
  }
}

// ---- Loading

const DATA_FILE = /^(library|runtime|weights)-[0-9a-f]{16}\.(wasm|bin)$/;

/** A function from the name of a file in the folder to its bytes. */
async function fileReader(folder) {
  if (globalThis.process?.versions?.node && !/^https?:/i.test(folder)) {
    const prefix = "node:"; // apart, so that bundlers for browsers do not look for these
    const [fs, url] = await Promise.all(
      ["fs/promises", "url"].map(
        (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ prefix + name),
      ),
    );
    const path = /^file:/i.test(folder) ? url.fileURLToPath(folder) : folder;
    return (name) => fs.readFile(`${path}/${name}`);
  }
  const base = new URL(folder, globalThis.document?.baseURI ?? globalThis.location?.href);
  base.pathname = base.pathname.replace(/\/?$/, "/");
  return async (name) => {
    // The other files get new names when they change.
    const cache = DATA_FILE.test(name) ? "default" : "no-cache";
    const response = await fetch(new URL(name + base.search, base), { cache });
    if (!response.ok) throw new Error(`${name} gives HTTP ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  };
}

async function readManifest(folder, read) {
  const text = await read("manifest.json").catch((error) => {
    throw new InvalidModelError(
      `${folder} is not a compiled model: cannot read its manifest.json (${error.message})`,
    );
  });
  const manifest = JSON.parse(LENIENT.decode(text));
  let problem;
  if (manifest?.format !== "tvm-sparse-ext") {
    problem = "is not a compiled model: its manifest is another kind";
  } else if (manifest.format_version > FORMAT_VERSION) {
    problem = `has format version ${manifest.format_version}; use the tvm-sparse.mjs that came with it`;
  } else if (manifest.platform.architecture !== "wasm32") {
    problem = `was compiled for ${manifest.platform.architecture}; compile it with the target wasm`;
  }
  if (problem) throw new InvalidModelError(`${folder} ${problem}`);
  return manifest;
}

async function readEntry(read, { file, bytes }) {
  if (!DATA_FILE.test(file)) throw new Error(`the manifest names the file ${quoted(String(file))}`);
  const content = await read(file);
  if (content.length !== bytes)
    throw new Error(`${file} has ${content.length} bytes, not ${bytes}`);
  return content;
}

async function loadFiles(manifest, read, verify) {
  const heap = new Heap();
  const weights = takeOrRefuse(heap, manifest.weights.bytes);
  const entries = [manifest, ...manifest.others].map(({ library }) => library);
  const [runtime, weightBytes, ...libraries] = await Promise.all(
    [manifest.runtime, manifest.weights, ...entries].map((entry) => readEntry(read, entry)),
  );
  const { xxh64 } = await instantiate(heap, await WebAssembly.compile(runtime));
  const check = (entry, content, address) => {
    const top = heap.top;
    const result = takeOrRefuse(heap, 8);
    if (!address) {
      address = takeOrRefuse(heap, content.length);
      heap.bytes.set(content, address);
    }
    xxh64(...[result, address, content.length].map(BigInt));
    const digest = new BigUint64Array(heap.memory.buffer, result, 1)[0]
      .toString(16)
      .padStart(16, "0");
    if (digest !== entry.xxh64) throw new Error(`${entry.file} does not match its checksum`);
    heap.bytes.fill(0, top, heap.top);
    heap.top = top;
  };
  check(manifest.runtime, runtime);
  heap.bytes.set(weightBytes, weights);
  if (verify) check(manifest.weights, weightBytes, weights);
  const signatures = Object.create(null);
  const models = [];
  for (const [i, library] of libraries.entries()) {
    check(entries[i], library);
    const module = await WebAssembly.compile(library);
    if (descriptionOf(module).weight_bytes > weightBytes.length) {
      throw new Error("the weights are not those of its library");
    }
    models.push(await Model.start(heap, module, weights, signatures));
    signatures[models[i].signature.name ?? "serving_default"] = models[i];
  }
  heap.firstSlot = heap.top;
  return models[0];
}

// A module with one SIMD instruction.
const PROBE = "AGFzbQEAAAABBQFgAAF7AwIBAAoIAQYAQQD9Dws=";

export async function load(
  folder = new URL(/* @vite-ignore */ ".", import.meta.url),
  { verify = true } = {},
) {
  if (!globalThis.WebAssembly?.validate(Uint8Array.from(atob(PROBE), (c) => c.charCodeAt(0)))) {
    throw new InvalidModelError("the model needs WebAssembly with SIMD, which this engine lacks");
  }
  const read = await fileReader(String(folder));
  try {
    return await loadFiles(await readManifest(folder, read), read, verify);
  } catch (error) {
    if (error instanceof InvalidModelError) throw error;
    throw new InvalidModelError(`${folder} is damaged: ${error.message}`, { cause: error });
  }
}
