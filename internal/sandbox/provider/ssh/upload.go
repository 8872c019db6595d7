package ssh

import (
	"bufio"
	"compress/gzip"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/text"
)

// The scripts are for any POSIX shell, and are sent as one line. A folder of another user's is refused, since that
// user could put any program there.
const (
	commonScript = `
		fail() { echo "$1; mend that, or set ssh.folder to another folder" >&2; exit 1; };
		cd 2>/dev/null;
		case $folder in /*) ;; *) folder=$PWD/$folder;; esac;
		own() { test ! -e "$folder" || test -O "$folder" || fail "$folder belongs to another user"; };
		own;
		guest=$folder/` + remote.GuestsFolder + `/$build;`

	serveScript = `
		if test -x "$guest" && test $(wc -c <"$guest") = $size; then exec "$guest" ` + remote.ServeCommand + ` "$folder"; fi;
		echo ` + remote.NoGuest

	// The input is the guest, compressed, and then nothing. The file gets its name only once it is whole and on disk.
	uploadScript = `
		umask 077;
		part=$guest.$random;
		trap 'rm -f "$part"' EXIT;
		trap exit HUP PIPE TERM;
		mkdir -p "${guest%/*}" && own && touch "$part" && chmod 700 "$part" || fail "cannot write to $folder";
		test -x "$part" || fail "programs cannot run from $folder, which is mounted noexec";
		gzip -d >"$part" || fail "cannot store the guest in $folder";
		found=$(sha256sum <"$part") && test "${found%% *}" = $sum || fail "the guest did not arrive whole in $folder";
		sync "$part" 2>/dev/null;
		mv -f "$part" "$guest" && echo ` + remote.Mark + "installed"
)

// script returns the line that runs one of the scripts. The variables are plain words.
func (p *Provider) script(guest guestbin.Binary, body string, variables ...string) string {
	return fmt.Sprintf("folder=%s build=%s size=%d %s; %s\n", text.Quote(p.options.Folder), guest.ID, guest.Size,
		strings.Join(variables, " "), strings.Join(strings.Fields(commonScript+body), " "))
}

// A progress is [provider.Spec.Report].
type progress func(step string, done, total int64)

// upload puts the guest on the other machine.
func (p *Provider) upload(ctx context.Context, report progress) error {
	s, err := p.login(ctx, func(*session) {})
	if err != nil {
		return err
	}
	defer s.stream.Abort()
	defer context.AfterFunc(ctx, s.stream.Abort)()
	file, err := os.Open(s.guest.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	sum := sha256.New()
	if _, err := io.Copy(sum, io.NewSectionReader(file, 0, s.guest.Size)); err != nil {
		return err
	}

	// If the script fails, its last words explain more than the failure to write.
	_, _ = io.WriteString(s, p.script(s.guest, uploadScript, fmt.Sprintf("sum=%x", sum.Sum(nil)), "random="+rand.Text()))
	_ = compress(s, file, func(done int64) { report("copying the guest to "+p.options.Address, done, s.guest.Size) })
	_ = s.stream.CloseWrite()
	_, err = s.NextLine()
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("there was no time to copy the guest (%s); `sandbox-mcp exec true` waits for that", text.Size(s.guest.Size))
	}
	return err
}

// compress uses gzip because every Linux machine can undo it.
func compress(to io.Writer, from io.Reader, report func(done int64)) error {
	const step = 1 << 20
	buffered := bufio.NewWriterSize(to, 64<<10)
	packer, _ := gzip.NewWriterLevel(buffered, gzip.BestSpeed) // The level is valid.
	for done := int64(0); ; done += step {
		report(done)
		if _, err := io.CopyN(packer, from, step); errors.Is(err, io.EOF) {
			return errors.Join(packer.Close(), buffered.Flush())
		} else if err != nil {
			return err
		}
	}
}
