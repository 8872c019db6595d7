//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/support/poll"
	"sandbox-mcp/test/testenv"
)

// mountMemory makes a folder with a file system of its own, so that a trial cannot fill the machine's disk.
func mountMemory(folder string, size int) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	return unix.Mount("tmpfs", folder, "tmpfs", 0, fmt.Sprint("mode=755,size=", size))
}

// freePort returns a port that is free together with those at some distances, all below the ones that Linux hands out.
func freePort(distances ...int) (port int) {
	for taken := true; taken; {
		port, taken = 20000+rand.IntN(2000), false
		for _, distance := range append(distances, 0) {
			listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port+distance))
			taken = taken || err != nil || listener.Close() != nil
		}
	}
	return port
}

// A daemon is the trial's own PostgreSQL or S3 server, which a script of .ci starts.
type daemon struct {
	script, folder string
	port           int
}

// do runs the script with up, kill or down.
func (d daemon) do(ctx context.Context, verb string) error {
	module, err := testenv.ModuleRoot()
	if err != nil {
		return err
	}
	return command(ctx, "env", fmt.Sprint("PORT=", d.port), filepath.Join(module, ".ci", d.script), verb, d.folder)
}

// restart kills the server, calls killed, and starts the server again.
func (d daemon) restart(ctx context.Context, killed func()) error {
	if err := d.do(ctx, "kill"); err != nil {
		return err
	}
	killed()
	return d.do(ctx, "up")
}

// A deployment is a store, its tenants, and the replicas that serve them. Its sandboxes are on a disk of their own.
type deployment struct {
	*world
	tokens   []string // by tenant
	replicas []*replica
}

type replica struct {
	address string
	command *exec.Cmd
}

func newDeployment(ctx context.Context, options Options, config string, diskSize, tenants int) (*deployment, error) {
	options.Env = append([]string{"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=testsecret"}, options.Env...)
	w, err := newWorld(ctx, options, rand.New(rand.NewPCG(options.Seed, 0)))
	if err != nil {
		return nil, err
	}
	d := &deployment{world: w}
	err = errors.Join(mountMemory(w.state, diskSize), os.WriteFile(w.config, []byte("provider: native\n"+openPolicy+config), 0o600))
	for n := 0; n < tenants && err == nil; n++ {
		var token string
		token, err = w.run(ctx, "token", "create", "--user", fmt.Sprint("user", n))
		d.tokens = append(d.tokens, strings.TrimSpace(token))
	}
	if err == nil {
		err = d.addReplica(ctx)
	}
	return d, err
}

func (d *deployment) addReplica(ctx context.Context) error {
	r := &replica{address: fmt.Sprint("127.0.0.1:", freePort())}
	d.replicas = append(d.replicas, r)
	return d.startReplica(ctx, r)
}

// startReplica returns once the replica is ready.
func (d *deployment) startReplica(ctx context.Context, r *replica) error {
	log, err := os.OpenFile(filepath.Join(d.root, "serve.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	r.command = d.command(context.WithoutCancel(ctx), "serve", "--http", r.address)
	r.command.Stderr = log
	if err := r.command.Start(); err != nil {
		return err
	}
	return await(ctx, "a replica to be ready", func() bool {
		response, err := http.Get("http://" + r.address + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
}

func await(ctx context.Context, what string, done func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	for !done() {
		if err := poll.Sleep(ctx, 20*time.Millisecond); err != nil {
			return fmt.Errorf("wait for %s: %w", what, context.Cause(ctx))
		}
	}
	return nil
}

func (r *replica) kill() {
	if r.command != nil && r.command.Process != nil {
		_, _ = r.command.Process.Kill(), r.command.Wait()
	}
}

// peakMemory returns the most that was ever resident of a replica.
func (r *replica) peakMemory() (bytes int64, _ error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.command.Process.Pid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &bytes)
	return bytes << 10, err
}

// connect returns a tenant's client of one replica.
func (d *deployment) connect(ctx context.Context, tenant int, r *replica) (session, error) {
	url, authorization := "http://"+r.address+"/mcp", "Bearer "+d.tokens[tenant]
	over, err := transport.NewStreamableHTTP(url,
		transport.WithHTTPBasicClient(&http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}),
		transport.WithHTTPHeaders(map[string]string{"Authorization": authorization}))
	if err != nil {
		return session{}, err
	}
	s, err := connectOver(ctx, over)
	s.url, s.authorization = url, authorization
	return s, err
}

// close ends the replicas, and removes the sandboxes with their disk. The receiver may be nil.
func (d *deployment) close(ctx context.Context) error {
	if d == nil {
		return nil
	}
	for _, r := range d.replicas {
		r.kill()
	}
	provider := native.New(native.Options{StateDir: d.state})
	environments, err := provider.List(ctx)
	for _, environment := range environments {
		err = errors.Join(err, provider.Destroy(ctx, environment.ID))
	}
	return errors.Join(err, provider.Close(), unix.Unmount(d.state, unix.MNT_DETACH))
}
