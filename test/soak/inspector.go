//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/volume"
	"github.com/docker/docker/client"
)

// An inspector looks at a provider's environments without the product's help. It finds them by their sandbox's key.
type inspector interface {
	// workspace returns the folder on this machine that holds the workspace's files.
	workspace(key string) string
	running(ctx context.Context, key string) bool
	// kill kills the guest, and reports whether there was one.
	kill(ctx context.Context, key string) bool
	// left lists the folders, containers and volumes that these sandboxes still have.
	left(ctx context.Context, keys []string) ([]string, error)
	Close() error
}

// A nativeInspector is the folder of the native environments.
type nativeInspector string

func (in nativeInspector) environment(key string) string { return filepath.Join(string(in), key) }
func (in nativeInspector) workspace(key string) string {
	return filepath.Join(string(in), key, "workspace")
}
func (in nativeInspector) Close() error { return nil }

func (in nativeInspector) running(_ context.Context, key string) bool {
	return guestOf(in.environment(key)) != 0
}

func (in nativeInspector) kill(_ context.Context, key string) bool {
	return killGuest(in.environment(key))
}

func (in nativeInspector) left(context.Context, []string) ([]string, error) {
	return filepath.Glob(in.environment("*"))
}

// A dockerInspector is an engine on this machine, whose volumes this user can read and write.
type dockerInspector struct {
	*client.Client
	volumes string
}

func openDocker(ctx context.Context, address string) (inspector, error) {
	api, err := client.NewClientWithOpts(client.WithHost(address), client.WithAPIVersionNegotiation())
	if err != nil {
		return nil, err
	}
	info, err := api.Info(ctx)
	if err != nil {
		return nil, errors.Join(err, api.Close())
	}
	volumes := filepath.Join(info.DockerRootDir, "volumes")
	if _, err := os.ReadDir(volumes); err != nil {
		return nil, errors.Join(fmt.Errorf("%w; the soak reads the engine's volumes itself, so run it as root on the engine's machine", err), api.Close())
	}
	return dockerInspector{api, volumes}, nil
}

func containerOf(key string) string { return "sandbox-mcp-" + key }

func (in dockerInspector) workspace(key string) string {
	return filepath.Join(in.volumes, containerOf(key)+"-workspace", "_data")
}

func (in dockerInspector) running(ctx context.Context, key string) bool {
	c, err := in.ContainerInspect(ctx, containerOf(key))
	return err == nil && c.State.Running
}

func (in dockerInspector) kill(ctx context.Context, key string) bool {
	return in.ContainerKill(ctx, containerOf(key), "KILL") == nil
}

func (in dockerInspector) left(ctx context.Context, keys []string) (names []string, _ error) {
	for _, key := range keys {
		for _, filter := range []filters.KeyValuePair{filters.Arg("name", key), filters.Arg("label", "sandbox-mcp.aide="+key)} {
			containers, errContainers := in.ContainerList(ctx, container.ListOptions{All: true, Filters: filters.NewArgs(filter)})
			volumes, errVolumes := in.VolumeList(ctx, volume.ListOptions{Filters: filters.NewArgs(filter)})
			if err := errors.Join(errContainers, errVolumes); err != nil {
				return nil, err
			}
			for _, c := range containers {
				names = append(names, c.Names...)
			}
			for _, v := range volumes.Volumes {
				names = append(names, v.Name)
			}
		}
	}
	return names, nil
}
