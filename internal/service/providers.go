package service

import (
	"cmp"
	"path/filepath"
	"slices"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/sandbox/docker"
	"sandbox-mcp/internal/sandbox/kube"
	"sandbox-mcp/internal/sandbox/kube/cluster"
	"sandbox-mcp/internal/sandbox/local"
	"sandbox-mcp/internal/sandbox/native"
)

// NewProvider returns the provider of an engine, which the caller must close. It needs no store. An
// empty binary is this program.
func NewProvider(loaded *config.Loaded, engine sandbox.Engine, binary string) (sandbox.Provider, error) {
	stateDir := loaded.Places.StateDir
	switch engine.Provider {
	case config.ProviderNative:
		return native.New(native.Options{StateDir: stateDir, Hidden: hiddenPaths(loaded), Binary: binary}), nil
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

// hiddenPaths lists the configuration's own files, and those that hold its secrets.
func hiddenPaths(loaded *config.Loaded) []string {
	paths := []string{loaded.Places.ConfigFile, loaded.Places.KeyFile}
	if loaded.Places.UserFile != "" {
		paths = append(paths, filepath.Dir(loaded.Places.UserFile))
	}
	for _, secret := range secretsIn(&loaded.Config) {
		paths = append(paths, secret.File)
	}
	slices.Sort(paths)
	return slices.DeleteFunc(slices.Compact(paths), func(path string) bool { return path == "" })
}
