//go:build linux

package soak

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/support/poll"
)

// greedyWait is how many seconds a greedy tenant waits for a command, and half of what it waits for a call.
const greedyWait = 300

// A greedyCall is made again and again by each of a greedy tenant's workers.
type greedyCall func(ctx context.Context, worker int) error

var greedyWays = []struct {
	name    string
	prepare func(context.Context, session, TeamOptions) (greedyCall, error)
}{
	{"diffs", prepareDiffs},
	{"writes", prepareWrites},
	{"fills", prepareFills},
	{"bodies", prepareBodies},
	{"memory and processes", prepareHogs},
}

// prepareDiffs compares two versions of a large text that differ in every hundredth line.
func prepareDiffs(ctx context.Context, s session, o TeamOptions) (greedyCall, error) {
	const lineLength = 32
	write := func(change string) (result, error) {
		return s.call(ctx, "exec", arguments{Command: fmt.Sprintf("seq -f %%031.0f %d | sed '%s' > large", o.FileSize/lineLength, change)})
	}
	first, err := write("")
	if err == nil {
		_, err = write("s/00$/xx/")
	}
	return func(ctx context.Context, _ int) error {
		_, err := s.call(ctx, "diff", arguments{From: first.Checkpoint})
		return err
	}, err
}

func boxOf(worker int) string { return fmt.Sprint("box", worker) }

// createAll makes as many sandboxes as a tenant may have, and checks that one more is refused.
func createAll(ctx context.Context, s session, count int) error {
	for n := range count {
		if _, err := s.call(ctx, "sandbox", arguments{Action: "create", Name: boxOf(n)}); err != nil {
			return err
		}
	}
	if r, _ := s.call(ctx, "sandbox", arguments{Action: "create", Name: boxOf(count)}); r.Code != "limit_exceeded" {
		return fmt.Errorf("a sandbox beyond the limit gave %+v", r)
	}
	return nil
}

// prepareWrites writes in every sandbox, as fast as the rate limit allows.
func prepareWrites(ctx context.Context, s session, o TeamOptions) (greedyCall, error) {
	var version atomic.Int64
	return func(ctx context.Context, worker int) error {
		_, err := s.call(ctx, "write", arguments{Sandbox: boxOf(worker), Path: "file", Content: fmt.Sprint(version.Add(1))})
		return err
	}, createAll(ctx, s, o.AtOnce)
}

// prepareFills writes without end in every sandbox: to /tmp, to the home folder, or to the workspace and so to the history.
func prepareFills(ctx context.Context, s session, o TeamOptions) (greedyCall, error) {
	commands := []string{"cat /dev/zero >> /tmp/fill", "cat /dev/zero >> ~/fill", "cat /dev/urandom >> fill"}
	return func(ctx context.Context, worker int) error {
		r, err := s.call(ctx, "exec", arguments{Sandbox: boxOf(worker), Command: commands[worker%len(commands)], WaitSeconds: greedyWait})
		if !strings.Contains(strings.Join(r.Limits, ""), "resources.disk") {
			return fmt.Errorf("the disk limit did not stop the command: %w", err)
		}
		_ = poll.Sleep(ctx, time.Second) // The caller sees that ctx has ended.
		return nil
	}, createAll(ctx, s, o.AtOnce)
}

// prepareHogs asks for twice the memory that a sandbox may have, and then for twice the processes.
func prepareHogs(_ context.Context, s session, o TeamOptions) (greedyCall, error) {
	limits := o.Resources.ForTenant()
	commands := [][2]string{
		{"resources.memory", fmt.Sprintf("head -c %d /dev/zero | tail", 2*limits.Memory)},
		{"resources.pids", fmt.Sprintf(`sh -c 'trap "kill 0" EXIT; for n in $(seq %d); do sleep 100 & done'`, 2*limits.PIDs)},
	}
	return func(ctx context.Context, worker int) error {
		if worker > 0 {
			<-ctx.Done()
			return ctx.Err()
		}
		for _, command := range commands {
			r, err := s.call(ctx, "exec", arguments{Command: command[1], WaitSeconds: greedyWait})
			if !strings.Contains(strings.Join(r.Limits, ""), command[0]) {
				return fmt.Errorf("%s did not stop the command: %+v: %w", command[0], r, err)
			}
		}
		return nil
	}, nil
}

// prepareBodies sends requests of nearly half the size of the large file. It encodes one itself, since the client would
// spend longer on each than the server does.
func prepareBodies(_ context.Context, s session, o TeamOptions) (greedyCall, error) {
	body := fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"write",
		"arguments":{"path":"/tmp/body","content":"%s"},"_meta":{%q:%q,%q:{}}}}`,
		strings.Repeat("x", o.FileSize*15/32), mcp.MetaKeyProtocolVersion, mcp.ProtocolVersion20260728, mcp.MetaKeyClientCapabilities)
	return func(ctx context.Context, _ int) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url, strings.NewReader(body))
		if err != nil {
			return err
		}
		request.Header = http.Header{
			"Authorization": {s.authorization}, "Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"},
			mcp.HeaderProtocolVersion: {mcp.ProtocolVersion20260728}, mcp.HeaderMethod: {"tools/call"}, mcp.HeaderName: {"write"},
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		answer, err := io.ReadAll(response.Body)
		if err == nil && !bytes.Contains(answer, []byte(`"operation":`)) {
			err = fmt.Errorf("write: %s: %s", response.Status, answer)
		}
		return err
	}, nil
}
