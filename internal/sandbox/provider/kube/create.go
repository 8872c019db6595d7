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
	quotaRetries   = 10
)

// askForGuest starts each script that takes a guest. It prints the machine's architecture and reads a size, which the
// guest follows. The script ends by printing "installed".
const askForGuest = `set -e
echo "$(uname -m 2>/dev/null)"
read -r size
`

// receiveGuest installs the guest, and tells the init container to exit. Its arguments are the guest's mode and the home folder.
const receiveGuest = askForGuest + `cat > ` + guestPath + `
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
	if _, err := p.await(ctx, m.Metadata.Name, installer, spec); err != nil {
		return nil, err
	}
	if err := p.installGuest(ctx, m.Metadata.Name, spec, guests); err != nil {
		return nil, errs.Unavailable.Errorf("cannot put the guest into a pod of %q, which needs sh, cat and chmod: %w", spec.Image, cmp.Or(ctx.Err(), err))
	}
	return p.await(ctx, m.Metadata.Name, mainContainer, spec)
}

func (p *Provider) submit(ctx context.Context, m manifest, query string) error {
	if err := p.fitToNamespace(ctx, &m); err != nil {
		return err
	}
	// Pods that are made at once race to update the namespace's quota.
	raced := func(err error) bool {
		return cluster.Refused(err, http.StatusConflict) && strings.Contains(err.Error(), "resourcequotas")
	}
	err := p.client.Post(ctx, p.collection("pods")+query, m, nil)
	for retries := 0; raced(err) && retries < quotaRetries && poll.Sleep(ctx, pollInterval) == nil; retries++ {
		err = p.client.Post(ctx, p.collection("pods")+query, m, nil)
	}
	switch {
	case cluster.Refused(err, http.StatusConflict) && !raced(err):
		return errs.Conflict.Errorf("the pod %s/%s exists", p.options.Namespace, m.Metadata.Name)
	case cluster.Refused(err, http.StatusNotFound):
		return fmt.Errorf("%w; create the namespace, or set kubernetes.namespace", err)
	case cluster.Refused(err, http.StatusUnprocessableEntity):
		return errs.InvalidArgument.Errorf("%w; check image, resources and workspace.root", err)
	case cluster.Refused(err, http.StatusForbidden) && strings.Contains(err.Error(), "exceeded quota"):
		return errs.LimitExceeded.Errorf("%w; remove a sandbox, lower resources, or raise the quota", err)
	case cluster.Refused(err, http.StatusForbidden) && len(m.Metadata.Owners) == 0 && strings.Contains(err.Error(), "security context constraint"):
		return fmt.Errorf("%w; to learn its user ids, this account must be able to get the namespace, as in deploy/sandboxes/role.yaml", err)
	}
	return err
}

// fitToNamespace gives a pod the first of the user ids that OpenShift allots to the namespace. It also names the namespace
// as the pod's controller, since `kubectl drain` refuses a pod without one, and no other owner lasts as long as every pod.
// An account that may not read the namespace goes without both.
func (p *Provider) fitToNamespace(ctx context.Context, m *manifest) error {
	var namespace struct {
		Metadata metadata `json:"metadata"`
	}
	err := p.client.Get(ctx, "/api/v1/namespaces/"+url.PathEscape(p.options.Namespace), &namespace)
	if forbidden(err) || cluster.Refused(err, http.StatusNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	m.Metadata.Owners = []owner{{APIVersion: "v1", Kind: "Namespace", Name: p.options.Namespace, UID: namespace.Metadata.UID, Controller: true}}
	var first int
	if _, err := fmt.Sscanf(namespace.Metadata.Annotations[annotationUserIDs], "%d", &first); err == nil && first > 0 {
		m.Spec.Security.User, m.Spec.Security.Group = first, first
	}
	return nil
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
	// The kernel hides a program that cannot be read from debuggers, from its first instruction on. Other kernels, such
	// as gVisor's, may run only what they can read.
	mode := "111"
	if p.options.RuntimeClass != "" {
		mode = "555"
	}
	return p.upload(ctx, name, installer, guests, receiveGuest, mode, homeFor(spec.Root))
}

// upload runs a script that starts with askForGuest.
func (p *Provider) upload(ctx context.Context, name, container string, guests guestSet, script string, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, installTimeout)
	defer cancel()
	stream, err := p.client.Exec(ctx, p.podPath(name), container, append([]string{"sh", "-c", script, "sh"}, args...)...)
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
