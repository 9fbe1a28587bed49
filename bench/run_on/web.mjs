// Node's half of web.py, which gives it a job as JSON and the inputs in the current folder.

import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, join } from "node:path";

const ARRAYS = {
  float16: Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array, uint8: Uint8Array,
};
/** Engines compile a function well only once it has run for a while. */
const WARM_UP_CALLS = 3;

async function onnxRuntimeWeb({ folder, model }, inputs) {
  const ort = createRequire(join(folder, "index.js"))("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "error";
  const weights = [`${model}.data`].filter(existsSync);
  const externalData = weights.map((path) => ({ path: basename(path), data: readFileSync(path) }));
  const session = await ort.InferenceSession.create(readFileSync(model), { externalData });
  const tensors = inputs.map(({ type, data, shape }) => new ort.Tensor(type, data, shape));
  const feeds = Object.fromEntries(session.inputNames.map((name, n) => [name, tensors[n]]));
  return () => session.run(feeds);
}

async function shortestTimes(calls, seconds) {
  const best = {};
  const end = performance.now() + 1000 * seconds;
  for (let round = 0; round < 2 * WARM_UP_CALLS || performance.now() < end; round++) {
    for (const [engine, call] of Object.entries(calls)) {
      const start = performance.now();
      await call();
      best[engine] = Math.min(best[engine] ?? Infinity, performance.now() - start);
    }
  }
  return best;
}

const job = JSON.parse(process.argv[2]);
const inputs = job.inputs.map(({ type, shape }, number) => {
  const bytes = new Uint8Array(readFileSync(`input_${number}`));
  return { type, shape, data: new ARRAYS[type](bytes.buffer) };
});
const model = await (await import(job.loader)).default();
const ircomp = () => model.functions[job.name](inputs);
const results = Object.values(ircomp());
results.forEach(({ data }, number) => writeFileSync(`result_${number}`, data));
const peer = job.peer && (await onnxRuntimeWeb(job.peer, inputs));
const times = peer ? await shortestTimes({ ircomp, "onnxruntime-web": peer }, job.seconds) : {};
console.log(JSON.stringify({ shapes: results.map(({ shape }) => shape), times }));
