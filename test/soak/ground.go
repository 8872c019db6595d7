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

// A ground is where sandboxes run, seen from outside the product. A sandbox is known by its key.
type ground interface {
	// workspace returns the folder of this machine that has the files.
	workspace(key string) string
	running(ctx context.Context, key string) bool
	// kill reports whether there was a guest to kill.
	kill(ctx context.Context, key string) bool
	// left names all that there is of some sandboxes.
	left(ctx context.Context, keys []string) ([]string, error)
	Close() error
}

// A nativeGround is the folder of the native environments.
type nativeGround string

func (g nativeGround) environment(key string) string { return filepath.Join(string(g), key) }
func (g nativeGround) workspace(key string) string   { return filepath.Join(string(g), key, "workspace") }
func (g nativeGround) Close() error                  { return nil }

func (g nativeGround) running(_ context.Context, key string) bool {
	return guestOf(g.environment(key)) != 0
}

func (g nativeGround) kill(_ context.Context, key string) bool { return killGuest(g.environment(key)) }

func (g nativeGround) left(context.Context, []string) ([]string, error) {
	return filepath.Glob(g.environment("*"))
}

// A dockerGround is an engine on this machine, whose volumes this user can read and write.
type dockerGround struct {
	*client.Client
	volumes string
}

func openDocker(ctx context.Context, address string) (ground, error) {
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
	return dockerGround{api, volumes}, nil
}

func containerOf(key string) string { return "sandbox-mcp-" + key }

func (g dockerGround) workspace(key string) string {
	return filepath.Join(g.volumes, containerOf(key)+"-workspace", "_data")
}

func (g dockerGround) running(ctx context.Context, key string) bool {
	c, err := g.ContainerInspect(ctx, containerOf(key))
	return err == nil && c.State.Running
}

func (g dockerGround) kill(ctx context.Context, key string) bool {
	return g.ContainerKill(ctx, containerOf(key), "KILL") == nil
}

func (g dockerGround) left(ctx context.Context, keys []string) (names []string, _ error) {
	for _, key := range keys {
		for _, filter := range []filters.KeyValuePair{filters.Arg("name", key), filters.Arg("label", "sandbox-mcp.aide="+key)} {
			containers, errContainers := g.ContainerList(ctx, container.ListOptions{All: true, Filters: filters.NewArgs(filter)})
			volumes, errVolumes := g.VolumeList(ctx, volume.ListOptions{Filters: filters.NewArgs(filter)})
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
