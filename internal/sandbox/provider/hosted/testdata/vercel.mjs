// Drives the stand-in for Vercel with Vercel's client, through each call that the provider makes. The client checks
// the form of every answer.
import assert from "node:assert/strict";
import { Sandbox } from "@vercel/sandbox";

// The client has no setting for its address, so each request is sent to the stand-in, and none can go elsewhere.
const { VERCEL_API_URL: standIn, VERCEL_TOKEN: token, VERCEL_TEAM_ID: teamId, VERCEL_PROJECT_ID: projectId } = process.env;
assert.equal(new URL(standIn).hostname, "127.0.0.1");
const realFetch = globalThis.fetch;
globalThis.fetch = (url, { dispatcher, ...options }) => {
  const { pathname, search } = new URL(url);
  return realFetch(standIn + pathname.replace(/^\/api/, "") + search, options);
};
const account = { token, teamId, projectId };
const refused = (call, status) => assert.rejects(call, (e) => e.response.status === status);

await refused(Sandbox.list({ ...account, token: "wrong" }), 401);
await refused(Sandbox.get({ ...account, name: "a" }), 404);

// The first request meets a rate limit, which the client waits out.
const names = ["a", "b", "c"];
for (const name of names) {
  await Sandbox.create({ ...account, name, tags: { one: "1" }, ports: [3000], timeout: 300_000, networkPolicy: "deny-all", persistent: true });
  await Sandbox.get({ ...account, name });
}
const listed = [];
for await (const item of await Sandbox.list(account)) listed.push(item.name);
assert.deepEqual(listed, names);

const box = await Sandbox.get({ ...account, name: "a" });
assert.deepEqual([box.status, box.networkPolicy, box.tags], ["running", "deny-all", { one: "1" }]);
assert.ok(box.domain(3000).startsWith("https://"));
const deadline = box.expiresAt.getTime();
await box.extendTimeout(60_000);
assert.equal(box.expiresAt.getTime(), deadline + 60_000);
await refused(box.extendTimeout(3_600_000), 400);

await box.writeFiles([{ path: "/tmp/file", content: Buffer.from("written") }]);
await box.stop();
assert.notEqual((await Sandbox.get({ ...account, name: "a" })).status, "running");
const result = await box.runCommand("sh", ["-c", "cat /tmp/file; exit 7"]); // This resumes it.
assert.deepEqual([result.exitCode, await result.stdout()], [7, "written"]);

for (const name of names) await (await Sandbox.get({ ...account, name })).delete();
console.log("done");
