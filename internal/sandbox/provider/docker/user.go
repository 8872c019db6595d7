package docker

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strconv"
	"strings"

	cerrdefs "github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/system"

	"sandbox-mcp/internal/config/devcontainer"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	fallbackHome = "/home/sandbox" // for a user to whom the image gives no home of their own
	maxAccounts  = 1 << 20
)

// An account is the user that the guest and commands run as.
type account struct {
	name     string // as the engine takes it
	uid, gid int
	home     string // if not empty, it must be made
	ownHome  string // the one that the image gives the user
}

// account chooses the spec's user, or else the image's. In a folder of this machine it chooses the local user instead,
// so that new files belong to them.
func (p *Provider) account(ctx context.Context, spec provider.Spec, image imageInfo, engine *system.Info) (account, error) {
	name := cmp.Or(spec.User, image.user)
	if spec.Devcontainer && spec.User == "" {
		found, err := p.api.ImageInspect(ctx, image.name)
		if err != nil {
			return account{}, p.failed("find the image "+image.name, err)
		}
		if found.Config != nil {
			name = cmp.Or(devcontainer.UserOfLabel(found.Config.Labels[devcontainer.Label]), name)
		}
	}
	if spec.Bind != "" {
		name = strconv.Itoa(os.Getuid()) + ":" + strconv.Itoa(os.Getgid())
		if slices.Contains(engine.SecurityOptions, "name=rootless") {
			name = "0:0" // In a rootless engine, root is the local user.
		}
	}
	user, group, _ := strings.Cut(name, ":")
	if slices.Contains([]string{"", "0", "root"}, user) && slices.Contains([]string{"", "0", "root"}, group) {
		home, _ := lookUpEnv(image.env, "HOME")
		return account{name: name, ownHome: cmp.Or(home, "/root")}, nil
	}
	helperContainer, remove, err := p.createHelperContainer(ctx, spec.ID, "", image.name)
	if err != nil {
		return account{}, p.failed("make a container to read the image's users from", err)
	}
	defer remove()
	return p.lookUp(ctx, helperContainer, name, image)
}

func (p *Provider) lookUp(ctx context.Context, helperContainer, name string, image imageInfo) (a account, err error) {
	const idField, groupField, homeField = 2, 3, 5
	user, group, _ := strings.Cut(name, ":")
	entry, err := p.entry(ctx, helperContainer, "/etc/passwd", user)
	if err != nil {
		return a, err
	}
	gid := entry[groupField]
	if group != "" {
		groupEntry, err := p.entry(ctx, helperContainer, "/etc/group", group)
		if err != nil {
			return a, err
		}
		gid = groupEntry[idField]
	}
	a.name = name
	if a.uid, err = strconv.Atoi(entry[idField]); err == nil && gid != "" {
		a.gid, err = strconv.Atoi(gid)
	}
	if err != nil {
		return a, errs.InvalidArgument.Errorf("the image %s is to run as %q, whom its /etc/passwd or /etc/group lacks; mend its USER, or the user in devcontainer.json", image.name, name)
	}
	home := entry[homeField]
	if set, ok := lookUpEnv(image.env, "HOME"); ok {
		home = set
	}
	if p.owns(ctx, helperContainer, home, a.uid) {
		a.ownHome = home
	} else {
		a.home = fallbackHome
	}
	return a, nil
}

// entry returns the fields of the line for a name or number. If there is no such line, only the number is set, to the
// key.
func (p *Provider) entry(ctx context.Context, helperContainer, file, key string) (fields [7]string, err error) {
	_, content, err := p.get(ctx, helperContainer, file, maxAccounts)
	if err != nil && !cerrdefs.IsNotFound(err) {
		return fields, p.failed("read the image's "+file, err)
	}
	for line := range strings.Lines(string(content)) {
		if found := strings.Split(strings.TrimSpace(line), ":"); len(found) > 2 && (found[0] == key || found[2] == key) {
			copy(fields[:], found)
			return fields, nil
		}
	}
	fields[2] = key
	if key == "root" || key == "" {
		fields[2] = "0"
	}
	return fields, nil
}

func (p *Provider) owns(ctx context.Context, helperContainer, folder string, uid int) bool {
	if folder == "" || folder == "/" {
		return false
	}
	header, _, err := p.get(ctx, helperContainer, folder, 0)
	return err == nil && header.Uid == uid
}

func lookUpEnv(env []string, name string) (string, bool) {
	for _, entry := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value, true
		}
	}
	return "", false
}
