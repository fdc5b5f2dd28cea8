/** Types for tvm-sparse.mjs, the loader of a model that tvm_sparse_ext has compiled for wasm. */

export type Numbers =
  | Int8Array
  | Uint8Array
  | Int16Array
  | Uint16Array
  | Int32Array
  | Uint32Array
  | BigInt64Array
  | BigUint64Array
  | Float32Array
  | Float64Array;

/** A string is text, or any bytes. A number for an integer input must be exact. */
export type Scalar = number | bigint | boolean | string | Uint8Array;

export type Nested = Scalar | Numbers | readonly Nested[];

export type Dense = Nested | { data: Numbers | readonly Scalar[]; shape: readonly number[] };

/** A sparse or ragged input may be given whole as lists of lists, and a sparse one by its parts. */
export type Input = Dense | { indices: Dense; values: Dense; dense_shape: Dense };

/**
 * An output, in row-major order. It is the caller's own. int64 is a BigInt64Array, bool a
 * Uint8Array, and a 16-bit float a Float32Array. A string that is not UTF-8 is a Uint8Array.
 */
export interface Tensor {
  data: Numbers | (string | Uint8Array)[];
  shape: number[];
}

export interface TensorSpec {
  name: string;
  dtype: string;
  /** null where any size will do. */
  shape: (number | null)[];
}

export interface Signature {
  name: string | null;
  inputs: TensorSpec[];
  outputs: TensorSpec[];
  /** The flat inputs that together form a sparse or ragged one. */
  composites: { name: string; kind: "sparse" | "ragged"; parts: string[] }[];
  /** Inputs that may be left out. */
  unused: string[];
}

export interface Model {
  /** Throws an InvalidInputError for inputs that the model refuses, and still works after that. */
  run(inputs: Record<string, Input> | Map<string, Input>): Record<string, Tensor>;
  readonly signature: Signature;
  /** Each signature that was compiled, this one among them. */
  readonly signatures: Record<string, Model>;
  /** The size of the memory that they share, weights included. It never shrinks. */
  readonly memoryBytes: number;
}

/**
 * Loads the model in a folder: a URL, or in Node a path. By default that is this file's folder.
 * With `verify: false` the weights are not compared with their checksum.
 */
export function load(folder?: string | URL, options?: { verify?: boolean }): Promise<Model>;

export class InvalidInputError extends Error {}

/** The files cannot be read, are damaged or too large, or the model fails whatever its inputs. */
export class InvalidModelError extends Error {}
