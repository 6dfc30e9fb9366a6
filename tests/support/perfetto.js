// Runs the WebAssembly build of Perfetto's trace processor under Node.
// Usage: node perfetto.js BUNDLE_FOLDER < requests > replies, both TraceProcessorRpcStream messages.
const fs = require("fs");
const path = require("path");

const folder = process.argv[2];
process.on("uncaughtException", (error) => {
  console.error(String(error.message || error).slice(0, 1000)); // the default prints the whole bundle
  process.exit(1);
});

// The bundle takes itself for a web worker that fetches its wasm file.
const worker = { location: { href: "engine_bundle.js" } };
const globals = {
  self: worker,
  process: undefined,
  require: undefined,
  WorkerGlobalScope: class {},
  console: { log() {}, warn() {}, error: console.error },
  XMLHttpRequest: class {
    open(method, url) {
      this.file = path.join(folder, path.basename(url));
    }
    send() {
      this.status = 200;
      this.response = new Uint8Array(fs.readFileSync(this.file)).buffer;
    }
  },
};
const bundle = fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8");
new Function(...Object.keys(globals), bundle)(...Object.values(globals));

const replies = [];
const port = { postMessage: (reply) => replies.push(Buffer.from(reply)) };
worker.onmessage({ data: port });
setTimeout(() => {
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
  process.stdout.write(Buffer.concat(replies));
});
