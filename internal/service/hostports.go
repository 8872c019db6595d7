package service

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

// A sandbox has its own loopback, so a command that means a database on the host is refused by its own kernel, and no
// proxy sees it. The port is offered after the failure instead. It is forwarded only once it is approved, since
// until then the sandbox may want it for a server of its own.

var (
	loopbackPort = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`(?i)(?:localhost|127\.0\.0\.1|0\.0\.0\.0|::1)(?:\W{0,4}port)?\W{1,4}(\d{1,5})\b`)
	})
	anyPort = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?:^|[^\w.]|-[pP])(\d{2,5})\b`) })
)

// triedPorts returns the ports of the loopback that a failed command may have found closed. Not every program names
// the port in its complaint, so it goes on to the command's own words, and then to the project's settings.
func (c *allowedCall) triedPorts(failed failedCommand) []uint16 {
	refused := containsAny(failed.output, "connection refused", "econnrefused", "connectexception", "t connect", "to connect", "connect call failed")
	if !refused && strings.TrimSpace(failed.output) != "" {
		return nil
	}
	if named := portsIn(loopbackPort(), failed.output); len(named) > 0 {
		return named
	}
	if named := portsIn(loopbackPort(), failed.line); len(named) > 0 || !refused {
		return named
	}
	settings := slices.Collect(maps.Values(c.loaded.Config.Workspace.Env))
	if project := c.loaded.Config.Workspace.Source.Path; project != "" {
		settings = append(settings, readSmallFile(filepath.Join(project, ".env")))
	}
	return append(portsIn(anyPort(), failed.line), portsIn(loopbackPort(), strings.Join(settings, "\n"))...)
}

func portsIn(pattern *regexp.Regexp, s string) (ports []uint16) {
	for _, match := range pattern.FindAllStringSubmatch(s, -1) {
		if port, err := strconv.ParseUint(match[1], 10, 16); err == nil {
			ports = append(ports, uint16(port))
		}
	}
	return ports
}

// readSmallFile returns "" for anything but a regular file of a modest size.
func readSmallFile(name string) string {
	const limit = 256 << 10
	if info, err := os.Lstat(name); err != nil || !info.Mode().IsRegular() || info.Size() > limit {
		return ""
	}
	content, _ := os.ReadFile(name)
	return string(content)
}

// offerHostPorts offers each port that a failed command tried, if the host has a service there and the sandbox has none.
func (c *allowedCall) offerHostPorts(ctx context.Context, failed failedCommand) (waiting []Connection) {
	tried := c.triedPorts(failed)
	if len(tried) == 0 {
		return nil
	}
	inUse, errGuest := wire.PortsInUse.Call(ctx, c.conn.Session, wire.None{})
	rules, err := c.link.Policy(ctx)
	if err != nil || errGuest != nil {
		return nil // The command's own result matters more.
	}
	room := maxHints
	for _, address := range egress.HostServices(ctx, c.loaded.Places.StateDir) {
		if room == 0 || !slices.Contains(tried, address.Port()) || slices.Contains(inUse, address.Port()) {
			continue
		}
		if verdict := rules.WithHostPorts(address).Host(address.Addr().String(), int(address.Port())); verdict.Decision != policy.Deny {
			room--
			waiting = append(waiting, c.offerHostPort(ctx, address, verdict)...)
		}
	}
	return waiting
}

// offerHostPort returns the offer if it still waits for an answer.
func (c *allowedCall) offerHostPort(ctx context.Context, address netip.AddrPort, verdict policy.Verdict) []Connection {
	_, err := Perform(ctx, c.link, Step[struct{}]{
		Config: c.loaded, Client: c.caller.Client,
		Judge: func() (gate.Action, error) {
			question := fmt.Sprintf("Let sandbox %q and its forks use this service of your machine?", c.name)
			return gate.Action{Subject: address.String(), Verdict: verdict, Connection: true, Question: question}, nil
		},
		Ask: func(approval gate.Approval) bool { return c.askOnce(ctx, approval) },
	})
	waiting, isWaiting := errors.AsType[*gate.ApprovalError](err)
	switch {
	case err == nil:
		c.link.network.hostPorts.open(address)
		c.note(fmt.Sprintf("Port %d now leads to the host's service at %s. Run the command again.", address.Port(), address))
	case isWaiting:
		c.link.network.hostPorts.expectAnswer()
		offer := Connection{Host: address.Addr().String(), Port: int(address.Port()), Approval: waiting.ID, ID: waiting.ID}
		offer.Reason = fmt.Sprintf("Nothing listens on port %d in the sandbox, but the host has a service there. If the command needs that one: %s, then try again.",
			address.Port(), waiting.Advice())
		return []Connection{offer}
	case errors.Is(err, errs.Denied):
		c.hint(ctx, fmt.Sprintf("The user refused the use of the host's service at %s. Start one in the sandbox, or do without.", address))
	}
	return nil
}

// askOnce puts an approval to the call's person, unless it has been put before, and reports whether they answered.
func (c *allowedCall) askOnce(ctx context.Context, approval gate.Approval) bool {
	if c.asker == nil {
		return false
	}
	if first, _ := wire.FirstTime.Call(ctx, c.conn.Session, approval.ID); !first { // The result still has the approval.
		return false
	}
	approval.Command = c.link.shownCommand(c.action.Subject)
	reply, withdrawn := c.asker.put(ctx, approval)
	if reply == gate.Dismissed {
		return withdrawn && ctx.Err() == nil
	}
	if err := c.storeReply(ctx, approval, reply); err != nil {
		c.note(fmt.Sprintf("The user's answer about %s was not stored in full: %v.", approval.Summary(), err))
	}
	return true
}

// hostPorts are the offered ports that one connection forwards. The gate still judges each use of them.
type hostPorts struct {
	mu       sync.Mutex
	approved []netip.AddrPort
	current  bool // no answer can have come since the approvals were read
	changed  bool // since the last refresh
}

func (h *hostPorts) open(address netip.AddrPort) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.add(address)
}

func (h *hostPorts) add(address netip.AddrPort) {
	if !slices.Contains(h.approved, address) {
		h.approved, h.changed = append(h.approved, address), true
	}
}

func (h *hostPorts) expectAnswer() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.current = false
}

// refresh reports whether there are new ports to forward. It reads the store only for a connection's first command,
// and while an offer waits for its answer.
func (h *hostPorts) refresh(ctx context.Context, link *Link) (changed bool, _ error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.current {
		approved, waiting, err := link.backend.gate.Connections(ctx, link.scope, policy.RuleHostService)
		if err != nil {
			return false, fmt.Errorf("look up the approved ports of the host: %w", err)
		}
		for _, address := range policy.LoopbackAddresses(approved...) {
			h.add(address)
		}
		h.current = !waiting
	}
	changed, h.changed = h.changed, false
	return changed, nil
}

// policy is [Link.Policy], with the approved ports of the host.
func (n *network) policy(ctx context.Context) (*policy.Policy, error) {
	rules, err := n.link.Policy(ctx)
	if err != nil {
		return nil, err
	}
	n.hostPorts.mu.Lock()
	defer n.hostPorts.mu.Unlock()
	return rules.WithHostPorts(n.hostPorts.approved...), nil
}
