package service

import (
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/command"
	"sandbox-mcp/internal/sandbox/provider/daytona"
	"sandbox-mcp/internal/sandbox/provider/docker"
	"sandbox-mcp/internal/sandbox/provider/kube"
	"sandbox-mcp/internal/sandbox/provider/local"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/sandbox/provider/sprites"
	"sandbox-mcp/internal/sandbox/provider/ssh"
	"sandbox-mcp/internal/sandbox/provider/vercel"
)

// Providers are the providers of this build. Auto tries its candidates in this order.
var Providers = provider.Kinds{
	native.Kind,
	docker.Kind,
	kube.Kind,
	ssh.Kind,
	command.Kind,
	sprites.Kind,
	daytona.Kind,
	vercel.Kind,
	local.Kind,
}

// OpenProvider returns the provider of a pool, which the caller must close. It needs no store.
func OpenProvider(loaded *config.Loaded, pool config.Pool) (provider.Provider, error) {
	kind := Providers.Get(pool.Provider)
	return kind.Open(kind.EngineAt(&loaded.Config, pool.Address), hostOf(loaded, ""))
}

// Unisolated reports whether a pool's sandboxes lack isolation.
func Unisolated(c *config.Config, pool config.Pool) bool {
	kind := Providers.Get(pool.Provider)
	return kind.PropertiesOf(kind.EngineAt(c, pool.Address)).Unisolated
}

// hostOf describes this machine to the providers. An empty binary is this program.
func hostOf(loaded *config.Loaded, binary string) provider.Host {
	return provider.Host{StateDir: loaded.Places.StateDir, Home: loaded.Places.Home, Binary: binary}
}
