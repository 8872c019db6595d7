// Drives the stand-in for Sprites with Fly's client, through each call that the provider makes.
import assert from "node:assert/strict";
import { once } from "node:events";
import { SpritesClient } from "@fly/sprites";

const baseURL = process.env.SPRITES_API_URL;
assert.equal(new URL(baseURL).hostname, "127.0.0.1");
const client = new SpritesClient(process.env.SPRITES_TOKEN, { baseURL });

await assert.rejects(client.createSprite("a"), (e) => e.isCreationRateLimited() && e.getRetryAfterSeconds() === 1);
await assert.rejects(new SpritesClient("wrong", { baseURL }).listSprites(), { statusCode: 401 });
await assert.rejects(client.getSprite("a"), { statusCode: 404 });

const names = ["a", "b", "c"];
for (const name of names) await client.createSprite(name, { labels: ["one=1"], config: { ramMB: 512, cpus: 1 } });
assert.equal((await client.listSprites()).hasMore, true);
assert.deepEqual((await client.listAllSprites()).map((s) => s.name), names);

await client.updateSprite("a", { labels: ["one=1", "two"] });
const sprite = await client.getSprite("a");
assert.deepEqual([sprite.status, sprite.labels], ["running", ["one=1", "two"]]);

const policy = { rules: [{ domain: "*", action: "deny" }] };
assert.deepEqual(await sprite.getNetworkPolicy(), { rules: [] });
await sprite.updateNetworkPolicy(policy);
assert.deepEqual(await sprite.getNetworkPolicy(), policy);

await sprite.filesystem().writeFile("/tmp/file", "written");
await assert.rejects(sprite.execFile("sh", ["-c", "cat /tmp/file; echo bad >&2; exit 7"]), (e) => {
  assert.deepEqual(e.result, { stdout: "written", stderr: "bad\n", exitCode: 7 });
  return true;
});

const cat = sprite.spawn("cat", [], { maxRunAfterDisconnect: "30s" });
await once(cat, "spawn");
const bytes = Buffer.from([0, 1, 2, 3, 4, 255]);
cat.stdin.end(bytes);
assert.deepEqual(Buffer.concat(await cat.stdout.toArray()), bytes);
assert.equal(await cat.wait(), 0);

for (const name of names) await client.deleteSprite(name);
console.log("done");
