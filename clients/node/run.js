// Runs a mission, and reports each recommended action as executed: node run.js HOST:PORT MISSION.yaml
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [address, missionPath] = process.argv.slice(2);
const includeDirs = [join(import.meta.dirname, "../../proto")];
const packageDefinition = protoLoader.loadSync("stratagem/v1/runs.proto", { includeDirs });
const { RunService } = grpc.loadPackageDefinition(packageDefinition).stratagem.v1;
const client = new RunService(address, grpc.credentials.createInsecure());
const startRun = promisify(client.StartRun.bind(client));
const observe = promisify(client.Observe.bind(client));

// A requestId makes a request safe to retry.
const { run } = await startRun({ missionText: readFileSync(missionPath, "utf8"), requestId: randomUUID() });
let decision = run.decision;
// The decision after the last step has no step.
while (decision.step) {
  const { step, act = {} } = decision;
  console.log(JSON.stringify({ step, act, value: decision.plan.value.mean }));
  const report = { step, done: { values: act }, requestId: randomUUID() };
  const response = await observe({ runId: run.id, report });
  decision = response.decision;
}
client.close();
