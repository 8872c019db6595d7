package kube

import (
	"bufio"
	"cmp"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/kube/cluster"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

const (
	installTimeout = 5 * time.Minute
	cleanupTimeout = 10 * time.Second
)

// receiveGuest is the script that installs the guest. It prints the machine's architecture, reads a size and then the
// guest from its input, and tells the init container to exit. Its arguments are the guest's mode and the home folder.
const receiveGuest = `set -e
echo "$(uname -m 2>/dev/null)"
read -r size
cat > ` + guestPath + `
chmod "$1" ` + guestPath + `
` + guestPath + ` guest pod prepare ` + filesFolder + ` "$2" "$size"
: > ` + installedPath + `
echo installed
kill -USR1 1`

// Create implements [provider.Provider]. It returns when the pod runs.
func (p *Provider) Create(ctx context.Context, spec provider.Spec) error {
	if err := checkSpec(spec); err != nil {
		return err
	}
	guests, err := p.guests()
	if err != nil {
		return err
	}
	if err := p.closeNetwork(ctx, spec, guests); err != nil {
		return err
	}
	spec.Report("starting a pod of "+spec.Image, 0, 0)
	_, err = p.launch(ctx, p.manifestOf(spec, guests.architectures()), spec, guests)
	return err
}

// guestSet holds the guests that there are, by architecture.
type guestSet map[string]guestbin.Binary

func (g guestSet) architectures() []string { return slices.Sorted(maps.Keys(g)) }

func (p *Provider) guests() (guestSet, error) {
	found := guestSet{}
	var first error
	for _, arch := range []string{runtime.GOARCH, "amd64", "arm64"} {
		if guest, err := guestbin.Find(p.options.Binary, arch); err == nil {
			found[arch] = guest
		} else {
			first = cmp.Or(first, err)
		}
	}
	if len(found) == 0 {
		return nil, first
	}
	return found, nil
}

// launch makes a pod and gives it its guest. If that fails, it deletes the pod.
func (p *Provider) launch(ctx context.Context, m manifest, spec provider.Spec, guests guestSet) (_ *pod, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			p.discard(ctx, m)
		}
	}()
	// The request is not cancelled with ctx, or it could make the pod after discard has looked for it.
	if err := p.submit(context.WithoutCancel(ctx), m, ""); err != nil {
		return nil, err
	}
	if _, err := p.await(ctx, m.Metadata.Name, installer, spec.Image); err != nil {
		return nil, err
	}
	if err := p.installGuest(ctx, m.Metadata.Name, spec, guests); err != nil {
		return nil, errs.Unavailable.Errorf("cannot put the guest into a pod of %q, which needs sh, cat and chmod: %w", spec.Image, cmp.Or(ctx.Err(), err))
	}
	return p.await(ctx, m.Metadata.Name, mainContainer, spec.Image)
}

func (p *Provider) submit(ctx context.Context, m manifest, query string) error {
	err := p.client.Post(ctx, p.collection("pods")+query, m, nil)
	switch {
	case cluster.Refused(err, http.StatusConflict):
		return errs.Conflict.Errorf("the pod %s/%s exists", p.options.Namespace, m.Metadata.Name)
	case cluster.Refused(err, http.StatusNotFound):
		return fmt.Errorf("%w; create the namespace, or set kubernetes.namespace", err)
	case cluster.Refused(err, http.StatusUnprocessableEntity):
		return errs.InvalidArgument.Errorf("%w; check image, resources and workspace.root", err)
	case cluster.Refused(err, http.StatusForbidden) && strings.Contains(err.Error(), "exceeded quota"):
		return errs.LimitExceeded.Errorf("%w; remove a sandbox, lower resources, or raise the quota", err)
	}
	return err
}

// discard deletes the pod of a manifest, but no other of that name. If the cluster is out of reach, the
// next Create finds the pod unfinished, and the manager replaces it.
func (p *Provider) discard(ctx context.Context, m manifest) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	found, _ := p.get(ctx, m.Metadata.Name)
	if found != nil && found.Metadata.Annotations[annotationSecret] == m.Metadata.Annotations[annotationSecret] {
		_ = p.client.Delete(ctx, p.podPath(m.Metadata.Name), found.Metadata.UID)
	}
}

func (p *Provider) installGuest(ctx context.Context, name string, spec provider.Spec, guests guestSet) error {
	ctx, cancel := context.WithTimeout(ctx, installTimeout)
	defer cancel()
	// The kernel hides a program that cannot be read from debuggers, from its first instruction on. Other kernels, such
	// as gVisor's, may run only what they can read.
	mode := "111"
	if p.options.RuntimeClass != "" {
		mode = "555"
	}
	stream, err := p.client.Exec(ctx, p.podPath(name), installer, "sh", "-c", receiveGuest, "sh", mode, homeFor(spec.Root))
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	output := bufio.NewReader(stream)
	machine, err := output.ReadSlice('\n')
	if err != nil {
		return err
	}
	guest, ok := guests[guestbin.Arch(strings.TrimSpace(string(machine)))]
	if !ok { // The image has no uname.
		guest = guests[guests.architectures()[0]]
	}
	// The script may fail and stop reading, so its output is read meanwhile.
	sent := make(chan error, 1)
	go func() { sent <- sendGuest(stream, guest) }()
	said, err := io.ReadAll(io.LimitReader(output, int64(output.Size())))
	_ = stream.Close()
	errSend := <-sent
	// The installer's end kills the script, so its exit code means nothing.
	if string(said) != "installed\n" {
		return errors.Join(cmp.Or(err, io.ErrUnexpectedEOF), errSend)
	}
	return nil
}

// sendGuest leaves out the symbols and debugging tables, which follow all that the kernel loads.
func sendGuest(stream *cluster.Stream, guest guestbin.Binary) error {
	defer stream.CloseWrite() //nolint:errcheck // The script reports what did not arrive.
	file, err := os.Open(guest.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	program, err := elf.NewFile(file)
	if err != nil {
		return err
	}
	var size int64
	for _, segment := range program.Progs {
		size = max(size, int64(segment.Off+segment.Filesz))
	}
	if _, err := fmt.Fprintln(stream, size); err != nil {
		return nil // The script has ended, and its own error says why.
	}
	_, _ = io.CopyN(stream, file, size) // As above; it also checks the size.
	return nil
}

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
		if err := cmp.Or(err, poll.Sleep(ctx, wait)); err != nil {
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
