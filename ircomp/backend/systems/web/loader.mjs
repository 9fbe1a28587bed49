// Loads the model, in a browser or in Node. The .d.mts file beside this one lists its functions.

const TENSOR_BYTES = 8 * 17; // An address and 16 sizes.
const DATA_SECTION = 11;
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, complex64: Float32Array, complex128: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  bool: Uint8Array,
};

// Reading the file

async function* chunksOf(source) {
  if (source instanceof ArrayBuffer) return yield new Uint8Array(source);
  if (ArrayBuffer.isView(source)) {
    return yield new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  }
  const isPath = typeof source === "string" && !source.includes("://") && !globalThis.location;
  if (isPath || `${source}`.startsWith("file:")) {
    const name = "node:fs"; // Bundlers are not to follow this import.
    const files = await import(/* webpackIgnore: true */ /* @vite-ignore */ name);
    const path = isPath ? source : new URL(source);
    return yield* files.createReadStream(path, { highWaterMark: 1 << 20 });
  }
  const response = source instanceof Response ? source : await fetch(source);
  if (!response.ok) throw new Error(`cannot load ${response.url}: status ${response.status}`);
  const reader = response.body.getReader();
  for (let next; !(next = await reader.read()).done; ) yield next.value;
}

class Stream {
  #chunks;
  #rest = new Uint8Array();

  constructor(source) {
    this.#chunks = chunksOf(source);
  }

  async fill(bytes) {
    for (let done = 0; done < bytes.length; ) {
      if (!this.#rest.length) this.#rest = (await this.#chunks.next()).value;
      if (!this.#rest) throw new Error(`cannot load ${FILE}: it ends too early`);
      const part = this.#rest.subarray(0, bytes.length - done);
      bytes.set(part, done);
      this.#rest = this.#rest.subarray(part.length);
      done += part.length;
    }
    return bytes;
  }

  take(count) {
    return this.fill(new Uint8Array(count));
  }

  async finish() {
    while (!(await this.#chunks.next()).done);
  }

  close() {
    return this.#chunks.return();
  }
}

/** ircomp writes the sizes of sections and of the data as five bytes of LEB128. */
function numberAt(bytes, start) {
  return bytes.subarray(start, start + 5).reduceRight((sum, byte) => sum * 128 + (byte & 127), 0);
}

/** The last section holds the weights. They go straight into memory, so there is no second copy. */
async function instantiate(stream) {
  const wrongFile = new Error(`cannot load the model: that file is not ${FILE}`);
  const code = [await stream.take(8)];
  if (String.fromCharCode(...code[0]) !== "\0asm\x01\0\0\0") throw wrongFile;
  for (let head; (head = await stream.take(6))[0] !== DATA_SECTION; ) {
    code.push(head, await stream.take(numberAt(head, 1)));
  }
  const { instance } = await WebAssembly.instantiate(await new Blob(code).arrayBuffer());
  if (!instance.exports[`${PREFIX}_description`]) throw wrongFile;
  const segment = await stream.take(14);
  const [address, size] = [numberAt(segment, 3), numberAt(segment, 9)];
  await stream.fill(new Uint8Array(instance.exports.memory.buffer, address, size));
  await stream.finish();
  return instance.exports;
}

// Tensors

/** Floats that JavaScript lacks are given as their bits. */
function arrayOf({ dtype }) {
  return ARRAYS[dtype] ?? (dtype.endsWith("float16") ? Uint16Array : Uint8Array);
}

function lengthOf(port, shape) {
  return shape.reduce((count, size) => count * size, port.dtype.startsWith("complex") ? 2 : 1);
}

/** The bits of an integer type, or else zero. */
function integerBits({ element }) {
  return element === "index" ? 64 : Number(element.match(/^u?i(\d+)$/)?.[1] ?? 0);
}

/** A plain array has no type of its own, and takes the argument's. */
function fromNumbers(port, numbers, refuse) {
  const [Typed, bits] = [arrayOf(port), BigInt(integerBits(port))];
  const unfit = (number) => refuse(`has the element ${number}, which is no ${port.element}`);
  if (!bits) return Typed.from(numbers, (x) => (typeof x === "number" ? x : unfit(x)));
  const isUnsigned = port.element.startsWith("u");
  const least = isUnsigned || bits === 1n ? 0n : -(1n << (bits - 1n));
  const end = port.has_sign && least < 0n ? -least : 1n << bits;
  return Typed.from(numbers, (number) => {
    const isWhole = Number.isInteger(number) || ["bigint", "boolean"].includes(typeof number);
    if (!isWhole || number < least || number >= end) unfit(number);
    return bits === 64n ? BigInt(number) : Number(number);
  });
}

function checkedTensor(port, given, refuse) {
  const isScalar = ["number", "bigint", "boolean"].includes(typeof given);
  let { data, shape } = isScalar ? { data: [given], shape: [] } : (given ?? refuse("is missing"));
  if (!Array.isArray(shape) || !shape.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    refuse("must be { data, shape }, with an array of whole numbers as its shape");
  }
  const differs = (size, axis) => typeof size === "number" && size !== shape[axis];
  if (shape.length !== port.shape.length || port.shape.some(differs)) {
    refuse(`must have the shape [${port.shape.map((size) => size ?? "?")}], not [${shape}]`);
  }
  if (Array.isArray(data) && port.dtype in ARRAYS) data = fromNumbers(port, data, refuse);
  const [wanted, found] = [arrayOf(port).name, data?.[Symbol.toStringTag]];
  const unsigned = port.has_sign ? wanted : wanted.replace("Int", "Uint");
  if (![wanted, unsigned].includes(found?.replace("Clamped", ""))) {
    refuse(`must have its data in a ${wanted}, not in ${found ?? typeof data}`);
  }
  if (data.length !== lengthOf(port, shape)) {
    refuse(`has ${data.length} numbers, and its shape [${shape}] needs ${lengthOf(port, shape)}`);
  }
  // In memory, a truth value is 0 or 1, and another narrow integer is extended by its top bit.
  const spare = 32 - integerBits(port);
  if (spare === 31) data = data.map(Boolean);
  else if (spare > 24 && spare < 32) data = data.map((x) => (x << spare) >> spare);
  return { data, shape };
}

function checkedArguments({ name, arguments: ports }, given = []) {
  const names = ports.map((port) => port.name);
  const listed = names.join(", ") || "none";
  if (Array.isArray(given) ? given.length !== ports.length : typeof given !== "object" || !given) {
    throw new TypeError(`${name} takes its arguments (${listed}) in an array, or in an object`);
  }
  const unknown = Array.isArray(given) ? [] : Object.keys(given).filter((x) => !names.includes(x));
  if (unknown.length) throw new TypeError(`${unknown} is no argument: ${name} takes ${listed}`);
  return ports.map((port, number) =>
    checkedTensor(port, given[Array.isArray(given) ? number : port.name], (problem) => {
      throw new TypeError(`argument ${number} (${port.name}) of ${name} ${problem}`);
    }),
  );
}

// Calling

/** The C interface. A view of memory is of no use once that has grown, so none is kept. */
class Library {
  constructor(exports) {
    this.exports = exports;
    this.description = JSON.parse(this.text(this.run("description")));
    this.abandoned = new FinalizationRegistry((address) => this.run("context_destroy", address));
    exports["rt.seed"](crypto.getRandomValues(new BigInt64Array(1))[0]);
  }

  run(name, ...operands) {
    return this.exports[`${PREFIX}_${name}`](...operands) >>> 0;
  }

  view(Typed, address, length) {
    return new Typed(this.exports.memory.buffer, address, length);
  }

  text(address) {
    const bytes = this.view(Uint8Array, address);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }

  /** `work` is given an array for the addresses that are to be freed after it. */
  withMemory(work) {
    const held = [];
    try {
      return work(held);
    } finally {
      for (const address of held) this.run("result_free", address);
    }
  }

  allocate(size, held) {
    const address = size < 2 ** 32 && this.exports["rt.allocate"](BigInt(size)) >>> 0;
    if (!address) throw new Error("out of memory");
    held.push(address);
    return address;
  }

  copyIn(data, held) {
    const address = this.allocate(data.byteLength, held);
    this.view(Uint8Array, address).set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    return address;
  }

  check(context, status) {
    if (status) throw new Error(this.text(this.run("context_error", context)));
  }

  writeTensor(tensors, number, address, shape = []) {
    this.view(BigInt64Array, tensors + number * TENSOR_BYTES).set([address, ...shape].map(BigInt));
  }

  readTensor(tensors, number, rank) {
    const start = tensors + number * TENSOR_BYTES;
    const shape = Array.from(this.view(BigInt64Array, start + 8, rank), Number);
    return { address: this.view(Uint32Array, start, 1)[0], shape };
  }

  call(context, { signature, allocated, call, shapes }, tensors, held) {
    const ports = signature.results;
    const inputs = this.allocate(TENSOR_BYTES * tensors.length, held);
    const results = this.allocate(TENSOR_BYTES * ports.length, held);
    const read = (number) => this.readTensor(results, number, ports[number].shape.length);
    tensors.forEach(({ data, shape }, n) => this.writeTensor(inputs, n, this.copyIn(data, held), shape));
    this.check(context, this.exports[shapes](context, inputs, results));
    ports.forEach((port, n) => {
      const size = lengthOf(port, read(n).shape) * arrayOf(port).BYTES_PER_ELEMENT;
      this.writeTensor(results, n, allocated[n] ? 0 : this.allocate(size, held));
    });
    this.check(context, this.exports[call](context, inputs, results));
    held.push(...ports.flatMap((_, n) => (allocated[n] ? [read(n).address] : [])));
    const named = ports.map((port, n) => {
      const { address, shape } = read(n);
      let data = this.view(arrayOf(port), address, lengthOf(port, shape)).slice();
      if (/^ui[24]$/.test(port.element)) data = data.map((x) => x & (2 ** integerBits(port) - 1));
      return [port.name, { data, shape }];
    });
    return Object.fromEntries(named);
  }
}

/** A model with a state of its own, which starts as that of the context at `source`, if any. */
function newContext(library, source) {
  // The functions keep this alive, even where a caller has taken them off the model.
  const own = { address: library.run("context_create", 1) };
  if (!own.address) throw new Error("out of memory");
  library.abandoned.register(own, own.address, own);

  function address() {
    if (!own.address) throw new Error("this context has been destroyed");
    return own.address;
  }

  function change(name, ...operands) {
    library.check(address(), library.run(name, address(), ...operands));
  }

  if (source) change("context_copy", source);
  const functions = library.description.functions.map((entry) => [
    entry.signature.name,
    (given) => {
      const tensors = checkedArguments(entry.signature, given);
      return library.withMemory((held) => library.call(address(), entry, tensors, held));
    },
  ]);
  return {
    // `await` would call a function that is named `then`.
    ...Object.fromEntries(functions.filter(([name]) => name !== "then")),
    functions: Object.fromEntries(functions),
    metadata: { ...library.description.metadata },
    context: () => newContext(library),
    reset: () => void library.run("context_reset", address()),
    copy: () => newContext(library, address()),
    truncate(length) {
      if (!Number.isInteger(length) || length < 0 || length >= 2 ** 31) {
        throw new RangeError(`cannot truncate to the length ${length}`);
      }
      change("context_truncate", BigInt(length));
    },
    select(rows) {
      const data = BigInt64Array.from(rows, BigInt);
      library.withMemory((held) => change("context_select", library.copyIn(data, held), BigInt(data.length)));
    },
    destroy() {
      library.abandoned.unregister(own);
      library.run("context_destroy", own.address);
      own.address = 0;
    },
  };
}

export default async function load(source = DEFAULT_SOURCE) {
  const stream = new Stream(source);
  try {
    return newContext(new Library(await instantiate(stream)));
  } finally {
    await stream.close();
  }
}
