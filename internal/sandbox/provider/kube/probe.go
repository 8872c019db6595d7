package kube

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	trustClosedFor = time.Hour
	trustOpenFor   = time.Minute // short, so that a cluster that was mended is soon accepted

	// settleFor is how long a network plugin may take to apply a policy to a new pod.
	settleFor   = 2 * time.Second
	probeWithin = 30 * time.Second
	// probeLife, in seconds, ends the pods of a process that died while probing.
	probeLife = 15 * 60
)

// A verdict is what a probe found.
type verdict struct {
	At      time.Time `json:"at"`
	Egress  bool      `json:"egress_open"`
	Ingress bool      `json:"ingress_open"`
}

func (v verdict) open() bool { return v.Egress || v.Ingress }

func (v verdict) fresh() bool {
	age := time.Since(v.At)
	return age >= 0 && (age < trustOpenFor || age < trustClosedFor && !v.open())
}

func (p *Provider) verdictPath() string {
	key := digest(p.client.Server() + "\n" + p.options.Namespace + "\n" + p.options.RuntimeClass)
	return filepath.Join(p.options.StateDir, "kubernetes", "network-"+key[:16]+".json")
}

// requireEnforcement probes the network unless this or another process has done so lately.
func (p *Provider) requireEnforcement(ctx context.Context, spec provider.Spec, guests guestSet) error {
	select {
	case p.probing <- struct{}{}:
		defer func() { <-p.probing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	var v verdict
	if kept, err := os.ReadFile(p.verdictPath()); err != nil || json.Unmarshal(kept, &v) != nil || !v.fresh() {
		if v, err = p.probe(ctx, spec, guests); err != nil {
			return err
		}
		// A verdict that is lost or torn only costs another probe.
		encoded, _ := json.Marshal(v)
		_ = os.MkdirAll(filepath.Dir(p.verdictPath()), 0o700)
		_ = os.WriteFile(p.verdictPath(), encoded, 0o600)
	}
	if !v.open() {
		return nil
	}
	what := "connected to another pod"
	if !v.Egress {
		what = "was reached by another pod"
	}
	return errs.Unavailable.Errorf("the cluster does not enforce NetworkPolicy: a pod that one closes %s, so no sandbox was made; "+
		"install a network plugin that does, such as Calico or Cilium, %s", what, acceptOpen)
}

// probe tries both ways between a pod that is closed as sandboxes are and one that is not.
func (p *Provider) probe(ctx context.Context, wanted provider.Spec, guests guestSet) (verdict, error) {
	report(wanted, "starting two pods to probe the network")
	p.sweepProbes(ctx)
	var inside, outside *pod
	starting, startCtx := errgroup.WithContext(ctx)
	for network, started := range map[string]**pod{networkClosed: &inside, "open": &outside} {
		spec := probeSpec(wanted.Image)
		m := p.manifestOf(spec, guests.architectures())
		m.Metadata.Labels[labelRole], m.Metadata.Labels[labelNetwork], m.Spec.Deadline = roleProbe, network, probeLife
		defer p.discard(ctx, m)
		starting.Go(func() (err error) {
			*started, err = p.launch(startCtx, m, spec, guests)
			return err
		})
	}
	if err := starting.Wait(); err != nil {
		return verdict{}, err
	}
	report(wanted, "checking that the cluster enforces NetworkPolicy")
	ctx, cancel := context.WithTimeout(ctx, probeWithin)
	defer cancel()
	for start := time.Now(); ; {
		settled := time.Since(start) > settleFor
		v, valid, err := p.tryBothWays(ctx, inside, outside)
		if err == nil && valid && (!v.open() || settled) {
			return v, nil
		}
		if err == nil {
			err = pause(ctx, settleFor/4)
		}
		if err != nil {
			return verdict{}, errs.Unavailable.Errorf("cannot tell whether the cluster enforces NetworkPolicy: %w", cmp.Or(ctx.Err(), err))
		}
	}
}

func probeSpec(image string) provider.Spec {
	return provider.Spec{
		ID: "sandbox-mcp-probe-" + strings.ToLower(rand.Text()[:10]), Image: image, Root: workspacePath, Linger: true,
		Resources: provider.Resources{Memory: requestedMemory, CPUs: 1},
	}
}

// tryBothWays is valid only if each pod could reach itself beforehand, which no policy forbids. Else
// a port that is not yet open would pass for a closed network.
func (p *Provider) tryBothWays(ctx context.Context, inside, outside *pod) (v verdict, valid bool, err error) {
	both := func(fromInside, fromOutside *pod) (in, out bool, err error) {
		var group errgroup.Group
		group.Go(func() (err error) { in, err = p.reaches(ctx, inside, fromInside); return err })
		group.Go(func() (err error) { out, err = p.reaches(ctx, outside, fromOutside); return err })
		err = group.Wait()
		return in, out, err
	}
	if in, out, err := both(inside, outside); err != nil || !in || !out {
		return v, false, err
	}
	v.At = time.Now()
	v.Egress, v.Ingress, err = both(outside, inside)
	return v, true, err
}

func (p *Provider) reaches(ctx context.Context, from, to *pod) (bool, error) {
	stream, err := p.client.Exec(ctx, p.podPath(from.Metadata.Name), worker,
		guestPath, "guest", "pod", "dial", net.JoinHostPort(to.Status.IP, strconv.Itoa(beaconPort)))
	if err != nil {
		return false, err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	const longest = 64
	answer, err := io.ReadAll(io.LimitReader(stream, longest))
	return string(answer) != "closed\n", err
}

// sweepProbes deletes what a process that died while probing left. The next probe tries again.
func (p *Provider) sweepProbes(ctx context.Context) {
	pods, _ := p.pods(ctx, roleProbe)
	for _, pod := range pods {
		if pod.ending() != "" {
			_ = p.client.Delete(ctx, p.podPath(pod.Metadata.Name), pod.Metadata.UID)
		}
	}
}
