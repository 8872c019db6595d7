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
)

const (
	startTimeout = 10 * time.Minute // for a large image
	// scheduleTimeout lets the scheduler find the room that a deleted pod is just giving up.
	scheduleTimeout = 3 * time.Second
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

// startError says what keeps a container from running, or is nil if waiting may help.
func (s containerStatus) startError(image string) error {
	if waiting := s.State.Waiting; waiting != nil && strings.Contains(waiting.Reason, "Image") {
		return errs.Unavailable.Errorf("the cluster cannot pull the image %q: %s; check its name, and the imagePullSecrets of the namespace's default service account",
			image, cmp.Or(waiting.Message, waiting.Reason))
	}
	if ended := cmp.Or(s.State.Terminated, s.Last.Terminated); s.Name == installer && s.State.Running == nil && ended != nil && ended.ExitCode != 0 {
		return errs.Unavailable.Errorf("the image %q does not start: %s; it needs sh, cat and chmod, for the node's architecture", image, ended.describe())
	}
	switch waiting := s.State.Waiting; {
	case waiting == nil:
	case waiting.Reason == "CrashLoopBackOff" && s.Last.Terminated != nil:
		return errs.Unavailable.Errorf("the sandbox's container keeps ending: %s; the cluster restarts it after a pause, so try again (%s)", s.Last.Terminated.describe(), waiting.Message)
	case strings.HasSuffix(waiting.Reason, "Error"):
		return errs.Unavailable.Errorf("the cluster cannot start a container of the image %q: %s: %s", image, waiting.Reason, waiting.Message)
	}
	return nil
}

func (d *stateDetail) describe() string {
	return strings.TrimSpace(fmt.Sprintf("%s, exit code %d. %s", d.Reason, d.ExitCode, d.Message))
}

// await returns the pod once one of its containers runs, and fails as soon as it is plain that it will not.
func (p *Provider) await(ctx context.Context, name, container, image string) (*pod, error) {
	for start := time.Now(); time.Since(start) < startTimeout; {
		found, err := p.get(ctx, name)
		if err != nil {
			return nil, err
		}
		if reason := found.endReason(); reason != "" {
			return nil, errs.Unavailable.Errorf("the pod %s/%s did not start: %s", p.options.Namespace, name, reason)
		}
		if found.status(container).State.Running != nil && found.Status.IP != "" {
			return found, nil
		}
		if err := cmp.Or(found.status(installer).startError(image), found.status(mainContainer).startError(image)); err != nil {
			return nil, err
		}
		if unscheduled, ok := found.falseCondition("PodScheduled"); ok && time.Since(start) > scheduleTimeout {
			return nil, errs.Unavailable.Errorf("the cluster cannot schedule the pod: %s Remove sandboxes or add nodes; "+
				"a node must run Linux on an architecture for which there is a guest", unscheduled.Message)
		}
		wait := pollInterval
		if time.Since(start) > slowAfter {
			wait = time.Second
			if container == installer {
				err = p.errorInEvents(ctx, found)
			}
		}
		if err := cmp.Or(err, provider.Sleep(ctx, wait)); err != nil {
			return nil, err
		}
	}
	return nil, errs.Unavailable.Errorf("the pod %s/%s did not start within %v; `kubectl get events` may say why", p.options.Namespace, name, startTimeout)
}

// errorInEvents finds a failure that the pod's status does not show, such as a runtime that the node lacks.
func (p *Provider) errorInEvents(ctx context.Context, of *pod) (failure error) {
	// Without the events the wait only ends later.
	events, _ := list[event](ctx, p.client, p.collection("events"), url.Values{"fieldSelector": {"involvedObject.uid=" + of.Metadata.UID}})
	for _, e := range events {
		switch e.Reason {
		case "Pulling", "Pulled":
			return nil
		case "FailedCreatePodSandBox":
			failure = errs.Unavailable.Errorf("the node cannot set up the pod: %s; check kubernetes.runtime_class and the node's network plugin", e.Message)
		}
	}
	return failure
}
