package service

import (
	"cmp"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/provider/docker"
	"sandbox-mcp/internal/sandbox/provider/kube"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/sandbox/provider/local"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/support/errs"
)

// NewProvider returns the provider of an engine, which the caller must close. It needs no store. An
// empty binary is this program.
func NewProvider(loaded *config.Loaded, engine sandbox.Engine, binary string) (sandbox.Provider, error) {
	stateDir := loaded.Places.StateDir
	switch engine.Provider {
	case config.ProviderNative:
		return native.New(native.Options{StateDir: stateDir, Binary: binary}), nil
	case config.ProviderDocker:
		return docker.New(docker.Options{Address: engine.Address, Runtime: engine.Runtime, Binary: binary})
	case config.ProviderKubernetes:
		return kube.New(kube.Options{
			Kubernetes: engine.Kubernetes, StateDir: stateDir, Image: loaded.Config.Image, Binary: binary,
			Cluster: cluster.FromEnvironment(loaded.Places.Home, cmp.Or(engine.Address, engine.Kubernetes.Context)),
		})
	case config.ProviderLocal:
		return local.New(local.Options{StateDir: stateDir, Binary: binary}), nil
	}
	return nil, errs.Unavailable.Errorf("this build has no provider %q", engine.Provider)
}
