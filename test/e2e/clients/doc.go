// Package clients tests the product with the real Claude Code, Codex and MCP Inspector: as clients of
// the server, and as harnesses inside a sandbox. Their model is a scripted stand-in.
//
// The programs come only from the folder that TEST_CLIENTS names, which .ci/clients.sh fills. They run
// with an empty home folder and a made-up key, in a network namespace that has nothing but loopback.
package clients
