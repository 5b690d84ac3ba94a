// Fits a line to the first of Anscombe's four data sets. Node 26 or later, with no packages.
//   node fit.mjs          tensors travel as JSON
//   node fit.mjs binary   tensors travel as safetensors, which suits large models
const url = `${process.env.GRADWIRE_URL ?? "http://localhost:8750"}/v1/sessions/anscombe-node`;
const x = [10, 8, 13, 9, 11, 14, 6, 4, 12, 7, 5];
const y = [8.04, 6.95, 7.58, 8.81, 8.33, 9.96, 7.24, 4.26, 10.84, 4.82, 5.68];

async function call(method, suffix, body, type = "application/json") {
  const headers = { "Content-Type": type, Authorization: `Bearer ${process.env.GRADWIRE_API_KEY ?? ""}` };
  const response = await fetch(url + suffix, { method, headers, body });
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

async function stepAsJson(gradient) {
  // JSON.stringify would print a typed array as an object.
  const response = await call("POST", "/step", JSON.stringify({ gradients: { w: Array.from(gradient) } }));
  return (await response.json()).parameters.w;
}

// A safetensors file is the header's length in 8 bytes, a JSON header, and the little-endian data.
async function stepAsBinary(gradient) {
  const w = { dtype: "F64", shape: [gradient.length], data_offsets: [0, gradient.byteLength] };
  const header = new TextEncoder().encode(JSON.stringify({ w }));
  const body = new Blob([BigUint64Array.of(BigInt(header.length)), header, gradient]);
  const reply = await (await call("POST", "/step", body, "application/vnd.safetensors")).arrayBuffer();
  const start = 8 + Number(new DataView(reply).getBigUint64(0, true));
  const [first, last] = JSON.parse(new TextDecoder().decode(reply.slice(8, start))).w.data_offsets;
  return new Float64Array(reply.slice(start + first, start + last));
}

let w = [0, 0];
const optimizer = { name: "sgd", lr: 0.01, momentum: 0.91 };
await call("PUT", "?if_exists=replace", JSON.stringify({ optimizer, parameters: { w } }));

for (let step = 0; step < 300; step++) {
  const gradient = new Float64Array(2); // of the mean squared error
  x.forEach((_, i) => {
    const error = w[0] + w[1] * x[i] - y[i];
    gradient[0] += (2 * error) / x.length;
    gradient[1] += (2 * error * x[i]) / x.length;
  });
  w = await (process.argv[2] === "binary" ? stepAsBinary : stepAsJson)(gradient);
}
console.log(JSON.stringify({ intercept: w[0], slope: w[1] }));
