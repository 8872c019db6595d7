// Drives the stand-in for Daytona with Daytona's clients, through each call that the provider makes.
import assert from "node:assert/strict";
import api from "@daytona/api-client";
import toolbox from "@daytona/toolbox-api-client";

const configured = (module, basePath, key = process.env.DAYTONA_API_KEY) => {
  assert.equal(new URL(basePath).hostname, "127.0.0.1");
  return new module.Configuration({ basePath, baseOptions: { headers: { Authorization: `Bearer ${key}` } } });
};
const sandboxes = new api.SandboxApi(configured(api, process.env.DAYTONA_API_URL));
const refused = (call, status) => assert.rejects(call, (e) => e.response.status === status);
async function reaches(name, state) {
  for (;;) {
    const { data } = await sandboxes.getSandbox(name);
    assert.ok(Object.values(api.SandboxState).includes(data.state), data.state);
    assert.ok(Object.values(api.SandboxDesiredState).includes(data.desiredState), data.desiredState);
    if (data.state === state) return data;
  }
}

await refused(sandboxes.createSandbox({ name: "a" }), 429);
await refused(new api.SandboxApi(configured(api, process.env.DAYTONA_API_URL, "wrong")).listSandboxes(), 401);
await refused(sandboxes.getSandbox("a"), 404);

const names = ["a", "b", "c", "other"];
for (const name of names) {
  const labels = { mine: String(name !== "other") };
  await sandboxes.createSandbox({ name, labels, networkBlockAll: true, autoStopInterval: 5, buildInfo: { dockerfileContent: "FROM debian" } });
  await reaches(name, api.SandboxState.STARTED);
}
const listed = [];
let cursor;
do {
  const { data } = await sandboxes.listSandboxes(undefined, cursor, 100, undefined, undefined, '{"mine":"true"}');
  listed.push(data.items.map((item) => item.name));
  cursor = data.nextCursor;
} while (cursor);
assert.deepEqual(listed, [["a", "b"], ["c"]]);

await sandboxes.setAutostopInterval("a", 20);
const box = await reaches("a", api.SandboxState.STARTED);
assert.deepEqual([box.networkBlockAll, box.autoStopInterval], [true, 20]);
await sandboxes.updateLastActivity(box.id);

const inside = configured(toolbox, `${box.toolboxProxyUrl}/${box.id}`);
await new toolbox.FileSystemApi(inside).uploadFile("/tmp/file", new File(["written"], "file"));
const before = (await sandboxes.getPortPreviewUrl("a", 3000)).data;
await sandboxes.stopSandbox("a");
await reaches("a", api.SandboxState.STOPPED);
await refused(new toolbox.ProcessApi(inside).executeCommand({ command: "true" }), 400);
await sandboxes.startSandbox("a");
await reaches("a", api.SandboxState.STARTED);
const { data: result } = await new toolbox.ProcessApi(inside).executeCommand({ command: "cat /tmp/file; exit 7" });
assert.deepEqual(result, { exitCode: 7, result: "written" });
const after = (await sandboxes.getPortPreviewUrl("a", 3000)).data;
assert.equal(after.url, before.url);
assert.notEqual(after.token, before.token);

for (const name of names) await sandboxes.deleteSandbox(name);
console.log("done");
