// An OpenID Connect issuer on the loopback, which prints its URL. Its login page takes any name and password.
// A user's first access token lasts for the seconds in the first argument, and a refreshed one for an hour.
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const { Provider } = createRequire(process.env.TEST_OIDC + "/")("oidc-provider");

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const url = `http://127.0.0.1:${server.address().port}`;
const provider = new Provider(url, {
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  scopes: ["openid", "offline_access", "sandbox"],
  features: {
    registration: { enabled: true },
    resourceIndicators: { getResourceServerInfo: () => ({ scope: "sandbox", accessTokenFormat: "jwt" }) },
  },
  issueRefreshToken: () => true,
  extraTokenClaims: () => ({ org: "acme" }),
  ttl: { AccessToken: (_, token) => (token.gty.includes("refresh_token") ? 3600 : Number(process.argv[2])) },
});
server.on("request", provider.callback());
console.log("issuer " + url);
