package hosted

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/poll"
)

// What is where on a machine. No command can see any of it.
const (
	// Folder is below the home folder of the machine's user.
	Folder = ".sandbox-mcp"
	// folderWord is that folder as a word of a script.
	folderWord = `"$HOME/` + Folder + `"`
	// guestWord is a link to the guest of the host that connected last.
	guestWord = folderWord + "/guest"

	// StdioScript carries out one request of package remote. The machine gets a name, since its id may change with each start.
	StdioScript = "exec " + guestWord + " " + remote.ServeCommand + " " + folderWord + " hosted"
)

const (
	// selectScript makes the guest of a build the current one, or else exits with missingGuest.
	selectScript = `cd ` + folderWord + ` 2>/dev/null && test -x "$build" || exit 3; test guest -ef "$build" || ln -sf "$build" guest`
	missingGuest = 3

	// unpackScript gives the guest its name only once it is whole and on disk. A guest that runs does not need its file.
	unpackScript = `set -e; test ! -e "$upload" || { umask 077; mkdir -p ` + folderWord + `/` + remote.GuestsFolder + `; cd ` + folderWord + `;
part=${upload##*/}; gzip -d <"$upload" >"$part"; chmod 700 "$part"; sync; rm -f ` + remote.GuestsFolder + `/*; mv -f "$part" "$build"; rm -f "$upload" || :; }; `
)

func (p *Provider) guest() (guestbin.Binary, error) {
	return guestbin.Find(p.options.Binary, p.options.Arch)
}

// install uploads this build's guest, unless the machine has it.
func (p *Provider) install(ctx context.Context, m Machine, spec provider.Spec) error {
	guest, err := p.guest()
	if err != nil {
		return err
	}
	upload := "/tmp/sandbox-mcp-" + rand.Text()
	variables := fmt.Sprintf("build=%s/%s upload=%s; ", remote.GuestsFolder, guest.ID, upload)
	if output, exitCode, err := m.Run(ctx, variables+selectScript); err != nil || exitCode == 0 {
		return err
	} else if exitCode != missingGuest {
		return errs.Unavailable.Errorf("cannot use the machine at %s, whose image needs sh and gzip: %s (exit code %d)", p.client.account.Service, p.client.Quote(output), exitCode)
	}

	spec.Report("copying the guest to "+p.client.account.Service, 0, 0)
	packed, err := compress(guest.Path)
	if err != nil {
		return err
	}
	// On a slow line, the upload takes longer than the machine stays on by itself.
	_, stopRenewing := poll.While(ctx, p.options.RenewEvery, func(ctx context.Context) error {
		if other, err := p.service.Find(ctx, spec.ID); err == nil {
			_ = other.KeepOn(ctx, OffAfter) // The next round tries again.
		}
		return nil
	})
	defer stopRenewing()
	if err := m.Upload(ctx, upload, packed); err != nil {
		return err
	}
	return p.client.RunOn(ctx, m, "install the guest, which needs gzip and room on the disk", variables+unpackScript+selectScript)
}

// compress uses gzip because every Linux machine can undo it.
func compress(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var packed bytes.Buffer
	packer, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed) // The level is valid.
	_, err = io.Copy(packer, file)
	err = errors.Join(err, packer.Close())
	return packed.Bytes(), err
}

// RunOn is [Machine.Run] for a script that must succeed.
func (c *Client) RunOn(ctx context.Context, m Machine, purpose, script string) error {
	output, exitCode, err := m.Run(ctx, script)
	if err == nil && exitCode != 0 {
		return errs.Unavailable.Errorf("at %s, cannot %s: %s (exit code %d)", c.account.Service, purpose, c.Quote(output), exitCode)
	}
	return err
}

// Ask has a machine's guest carry out a request, and returns the session after its answer.
func (c *Client) Ask(ctx context.Context, m Machine, request remote.Request) (*remote.Session, error) {
	stream, err := m.Dial(ctx)
	if err != nil {
		return nil, err
	}
	session := remote.NewSession(stream)
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	if _, err = session.Ask(request); !stop() {
		err = ctx.Err()
	}
	if err == nil {
		return session, nil
	}
	_ = stream.Close() // The first error is the one to report.
	if errs.ClassOf(err) == errs.Internal {
		return nil, errs.Unavailable.Errorf("the machine at %s did not answer: %w; try again", c.account.Service, err)
	}
	return nil, fmt.Errorf("on the machine at %s: %w", c.account.Service, err)
}
