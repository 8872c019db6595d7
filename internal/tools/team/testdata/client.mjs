// Signs in with an official MCP client library, and calls a tool before and after its access token expires.
// usage: client.mjs sdk|client URL USER
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { setTimeout } from "node:timers/promises";

const [library, url, user] = process.argv.slice(2);
const load = (name) => createRequire(process.env.TEST_OIDC + "/")("@modelcontextprotocol/" + name);
const { Client, StreamableHTTPClientTransport, UnauthorizedError } =
  library === "client"
    ? load("client")
    : { ...load("sdk/client/index.js"), ...load("sdk/client/streamableHttp.js"), ...load("sdk/client/auth.js") };

const redirectUrl = "http://127.0.0.1:1/callback";

// browse does what a person would on the issuer's pages, and returns the parameters for the client.
async function browse(address) {
  const cookies = new Map();
  let form;
  while (!address.href.startsWith(redirectUrl)) {
    const headers = { cookie: [...cookies.values()].join("; ") };
    const response = await fetch(address, { redirect: "manual", headers, method: form ? "POST" : "GET", body: form });
    for (const cookie of response.headers.getSetCookie()) cookies.set(cookie.split("=")[0], cookie.split(";")[0]);
    const page = await response.text();
    const prompt = page.match(/name="prompt" value="(\w+)"/)?.[1];
    assert(prompt || response.headers.has("location"), page);
    form = prompt && new URLSearchParams({ prompt, login: user, password: "any" });
    address = new URL(response.headers.get("location") ?? "", address);
  }
  return address.searchParams;
}

const kept = { logins: [] };
const authProvider = {
  redirectUrl,
  clientMetadata: {
    redirect_uris: [redirectUrl],
    grant_types: ["authorization_code", "refresh_token"],
    token_endpoint_auth_method: "none",
  },
  redirectToAuthorization: (address) => void kept.logins.push(address),
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => kept[name];
  authProvider["save" + name[0].toUpperCase() + name.slice(1)] = (value) => void (kept[name] = value);
}
const newClient = () => new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: "auto" } });
const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });

let transport = newTransport();
await assert.rejects(newClient().connect(transport), UnauthorizedError);
assert.equal(kept.logins[0].searchParams.get("code_challenge_method"), "S256");
const answer = await browse(kept.logins[0]);
assert(answer.has("code"), answer.toString());
await transport.finishAuth(library === "client" ? answer : answer.get("code"));
const first = kept.tokens.access_token;

const client = newClient();
await client.connect((transport = newTransport()));
const session = transport.sessionId;
assert.equal(session === undefined, library === "client", "the newer library uses the revision without sessions");
const call = async (name, args) => JSON.stringify(await client.callTool({ name, arguments: args }));
await call("write", { path: "note.txt", content: "written by " + library });

while ((await fetch(url, { method: "PUT", headers: { authorization: "Bearer " + first } })).status !== 401) await setTimeout(100);
assert.match(await call("read", { path: "note.txt" }), new RegExp("written by " + library));
assert.notEqual(kept.tokens.access_token, first);
assert.equal(transport.sessionId, session);
assert.equal(kept.logins.length, 1);
await client.close();
