// A small cache-aware router. It serves POST /v1/completions for prompts of token ids, and replies
// that are not streamed. Usage: node dist/router.js SERVER_ADDRESS PORT
import { createServer, type IncomingMessage } from "node:http";
import { json } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

import type { Finish } from "./generated/kvatlas/v1/Finish.js";
import type { NodeStatus__Output } from "./generated/kvatlas/v1/NodeStatus.js";
import type { PlaceResponse__Output } from "./generated/kvatlas/v1/PlaceResponse.js";
import type { ProtoGrpcType } from "./generated/router.js";

const TIMEOUT_MS = 1000;
const LIST_EVERY_MS = 5000;
// These say that no server answered. Any other status is the server's own verdict on the request.
const UNANSWERED = [grpc.status.UNAVAILABLE, grpc.status.DEADLINE_EXCEEDED];
// Ready, incomplete and syncing, in types.proto.
const TAKING_TRAFFIC = [1, 2, 3];

interface Completion {
  model: string;
  prompt: number[];
  cache_salt?: string;
  stream?: boolean;
}

interface Choice {
  endpoint: string;
  rank?: number;
  bookingId?: string; // unset if we chose without a server
}

class Refusal extends Error {
  constructor(readonly status: number, message: string) {
    super(message);
  }
}

const [serverAddress = "127.0.0.1:7400", port = "7410"] = process.argv.slice(2);
const definition = loadSync("kvatlas_proto/v1/router.proto", {
  includeDirs: [fileURLToPath(new URL("../../../proto", import.meta.url))],
  longs: String,
  defaults: true,
});
const { Router } = (grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType).kvatlas.v1;
const atlas = new Router(serverAddress, grpc.credentials.createInsecure());
const soon = () => ({ deadline: Date.now() + TIMEOUT_MS });

let lastKnown: NodeStatus__Output[] = [];
let turn = 0;

function listNodes(): void {
  atlas.listNodes({}, soon(), (error, listed) => {
    // A server that has just started lists no nodes until their agents are back.
    if (!error && listed?.nodes.length) lastKnown = listed.nodes;
  });
}

async function choose({ model, prompt, cache_salt }: Completion): Promise<Choice> {
  try {
    const request = { model, prompt: { tokens: prompt, salt: cache_salt } };
    const { target, bookingId } = await new Promise<PlaceResponse__Output>((resolve, reject) =>
      atlas.place(request, soon(), (error, answer) => (answer ? resolve(answer) : reject(error))),
    );
    return { endpoint: target!.endpoint, rank: target!.localRank, bookingId };
  } catch (error) {
    const { code, details } = error as grpc.ServiceError;
    // Fail open: take turns among the nodes that last took this model's requests.
    const nodes = lastKnown.filter(
      (node) => node.model === model && node.serving && TAKING_TRAFFIC.includes(node.state),
    );
    if (!UNANSWERED.includes(code) || !nodes.length) {
      throw new Refusal(code === grpc.status.NOT_FOUND ? 404 : 503, details);
    }
    const node = nodes[turn++ % nodes.length];
    return { endpoint: node.endpoint, rank: node.engine?.localRank };
  }
}

async function complete(incoming: IncomingMessage): Promise<[number, string]> {
  const body = (await json(incoming).catch(() => null)) as Completion | null;
  const hasIds = Array.isArray(body?.prompt) && body.prompt.every(Number.isInteger);
  if (incoming.url !== "/v1/completions" || !body || !hasIds || body.stream) {
    throw new Refusal(400, "POST token ids to /v1/completions, without `stream`.");
  }
  const { endpoint, rank, bookingId } = await choose(body);
  const headers = new Headers({ "Content-Type": "application/json" });
  if (rank !== undefined) headers.set("X-data-parallel-rank", String(rank));
  let finish: Finish = { failed: true };
  try {
    const request = { method: "POST", headers, body: JSON.stringify(body) };
    const reply = await fetch(`${endpoint}/v1/completions`, request);
    const text = await reply.text();
    // The engine's own count lets kvatlas check its index. A bad request is no node's fault.
    if (reply.ok) finish = { cachedTokens: JSON.parse(text).usage?.prompt_tokens_details?.cached_tokens };
    else if (reply.status < 500) finish = { failed: true, cancelled: true };
    return [reply.status, text];
  } finally {
    // Nobody waits for the report. If it is lost, the booking ends with its lease.
    const reports = [{ model: body.model, bookingId, finish }];
    if (bookingId) atlas.report({ reports }, soon(), () => {});
  }
}

listNodes();
setInterval(listNodes, LIST_EVERY_MS);
createServer(async (incoming, response) => {
  const [status, text] = await complete(incoming).catch((error): [number, string] => [
    error instanceof Refusal ? error.status : 502,
    JSON.stringify({ error: { message: error.message } }),
  ]);
  response.writeHead(status, { "Content-Type": "application/json" }).end(text);
}).listen(Number(port), "127.0.0.1");
