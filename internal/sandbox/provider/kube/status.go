package kube

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	// startTimeout is for a large image, and again for a node that an autoscaler has promised.
	startTimeout = 10 * time.Minute
	// usualPatience is how long an obstacle that may pass is waited out.
	usualPatience = 2 * time.Minute
	// slowAfter is when a start is slow enough to ask the pod's events why, and to poll less often.
	slowAfter = 5 * time.Second
)

func (p *pod) status(name string) containerStatus {
	for _, status := range slices.Concat(p.Status.Init, p.Status.Containers) {
		if status.Name == name {
			return status
		}
	}
	return containerStatus{}
}

// falseCondition returns the condition of this type if it is false.
func (p *pod) falseCondition(kind string) (condition, bool) {
	for _, c := range p.Status.Conditions {
		if c.Type == kind && c.Status == "False" {
			return c, true
		}
	}
	return condition{}, false
}

// endReason says why the pod will run no more, or is empty.
func (p *pod) endReason() string {
	switch {
	case p == nil || !p.Metadata.Deleted.IsZero():
		return "it was deleted"
	case p.Status.Phase == "Failed" || p.Status.Phase == "Succeeded":
		return cmp.Or(p.Status.Message, "it has ended")
	}
	return ""
}

// guestRuns goes by readiness. A pod that has not been ready yet has only just started its guest.
func (p *pod) guestRuns() bool {
	running := p.status(mainContainer).State.Running
	if running == nil || p.endReason() != "" {
		return false
	}
	unready, ok := p.falseCondition("Ready")
	return !ok || !unready.Since.After(running.Started)
}

// unfinished reports whether the pod never got its guest.
func (p *pod) unfinished() bool {
	install, work := p.status(installer), p.status(mainContainer)
	return install.State.Terminated == nil && install.Restarts == 0 && work.State.Running == nil && work.Last.Terminated == nil
}

// An obstacle keeps a pod from starting. The zero value is none.
type obstacle struct {
	err   error
	final bool // the cluster's own retries will not help

	noNode, nodePromised bool
}

// mayPass reports whether a node's message tells of a busy or unsteady registry or runtime.
func mayPass(message string) bool {
	message = strings.ToLower(message)
	return slices.ContainsFunc([]string{
		"qps exceeded", "too many requests", "toomanyrequests", "internal server error", "bad gateway", "service unavailable",
		"timeout", "time-out", "timed out", "deadline exceeded", "connection reset", "unexpected eof", "is reserved for",
	}, func(sign string) bool { return strings.Contains(message, sign) })
}

func (s containerStatus) obstacle(image string) obstacle {
	if waiting := s.State.Waiting; waiting != nil && strings.Contains(waiting.Reason, "Image") {
		// Some versions do not repeat the cause during a back-off. It was judged when the pull failed.
		noCause := waiting.Reason == "ImagePullBackOff" && !strings.Contains(waiting.Message, "ErrImagePull")
		return obstacle{err: errs.Unavailable.Errorf("the cluster cannot pull the image %q: %s; check its name, and the imagePullSecrets of the namespace's default service account",
			image, cmp.Or(waiting.Message, waiting.Reason)), final: !noCause && !mayPass(waiting.Message)}
	}
	if ended := cmp.Or(s.State.Terminated, s.Last.Terminated); s.Name == installer && s.State.Running == nil && ended != nil && ended.ExitCode != 0 {
		return obstacle{err: errs.Unavailable.Errorf("the image %q does not start: %s; it needs sh, cat and chmod, for the node's architecture",
			image, ended.describe()), final: !mayPass(ended.Message)}
	}
	switch waiting := s.State.Waiting; {
	case waiting == nil:
	case waiting.Reason == "CrashLoopBackOff" && s.Last.Terminated != nil:
		return obstacle{err: errs.Unavailable.Errorf("the sandbox's container keeps ending: %s; the cluster restarts it after a pause, so try again (%s)",
			s.Last.Terminated.describe(), waiting.Message), final: true}
	case strings.HasSuffix(waiting.Reason, "Error"):
		return obstacle{err: errs.Unavailable.Errorf("the cluster cannot start a container of the image %q: %s: %s", image, waiting.Reason, waiting.Message), final: !mayPass(waiting.Message)}
	}
	return obstacle{}
}

func (d *stateDetail) describe() string {
	return strings.TrimSpace(fmt.Sprintf("%s, exit code %d. %s", d.Reason, d.ExitCode, d.Message))
}

// await returns the pod once one of its containers runs, and fails as soon as it is plain that it will not.
func (p *Provider) await(ctx context.Context, name, container string, spec provider.Spec) (*pod, error) {
	var (
		start    = time.Now()
		clearAt  = start // when the pod last met no obstacle
		last     obstacle
		reported string
	)
	for deadline := start.Add(startTimeout); time.Now().Before(deadline); {
		slow := time.Since(start) > slowAfter
		found, err := p.get(ctx, name)
		met := obstacle{err: err, final: forbidden(err)}
		switch {
		case err != nil:
		case found.endReason() != "":
			return nil, errs.Unavailable.Errorf("the pod %s/%s did not start: %s", p.options.Namespace, name, found.endReason())
		case found.status(container).State.Running != nil && found.Status.IP != "":
			return found, nil
		default:
			met = p.obstacleOf(ctx, found, spec.Image, slow && container == installer)
		}
		// The wait for a node, and the wait on it, each have their own time.
		if met.noNode {
			deadline = time.Now().Add(startTimeout)
		}
		if met.err == nil || last.noNode && !met.noNode {
			clearAt = time.Now()
		}
		if waited := time.Since(clearAt); met.err != nil && (met.final || waited > startTimeout || waited > p.patience && !met.nodePromised) {
			return nil, met.err
		}
		if last = met; met.err != nil && met.err.Error() != reported {
			reported = met.err.Error()
			spec.Report("waiting, as "+reported, 0, 0)
		}
		wait := pollInterval
		if slow {
			wait = time.Second
		}
		if err := poll.Sleep(ctx, wait); err != nil {
			return nil, err
		}
	}
	return nil, errs.Unavailable.Errorf("the pod %s/%s did not start within %v; `kubectl get events` may say why", p.options.Namespace, name, startTimeout)
}

func (p *Provider) obstacleOf(ctx context.Context, of *pod, image string, askEvents bool) obstacle {
	var events []event
	if askEvents {
		// Without the events the wait only ends at another time.
		events, _ = list[event](ctx, p.client, p.collection("events"), url.Values{"fieldSelector": {"involvedObject.uid=" + of.Metadata.UID}})
	}
	if unscheduled, ok := of.falseCondition("PodScheduled"); ok {
		return obstacle{
			err: errs.Unavailable.Errorf("the cluster cannot schedule the pod: %s Remove sandboxes or add nodes; "+
				"a node must run Linux on an architecture for which there is a guest", unscheduled.Message),
			noNode: true, nodePromised: slices.ContainsFunc(events, event.promisesNode),
		}
	}
	for _, container := range []string{installer, mainContainer} {
		if met := of.status(container).obstacle(image); met.err != nil {
			return met
		}
	}
	return obstacleInEvents(events)
}

// promisesNode knows the events of the Cluster Autoscaler and of Karpenter.
func (e event) promisesNode() bool { return e.Reason == "TriggeredScaleUp" || e.Reason == "Nominated" }

// obstacleInEvents finds one that the pod's status does not show. A new node's network plugin often fails at first,
// but a runtime that the node lacks will not come.
func obstacleInEvents(events []event) (met obstacle) {
	for _, e := range events {
		switch e.Reason {
		case "Pulling", "Pulled":
			return obstacle{}
		case "FailedCreatePodSandBox":
			met.err = errs.Unavailable.Errorf("the node cannot set up the pod: %s; check kubernetes.runtime_class and the node's network plugin", e.Message)
			met.final = strings.Contains(e.Message, "no runtime for") || strings.Contains(e.Message, "failed to find runtime handler")
		}
	}
	return met
}
