package kube

import (
	"cmp"
	"context"
	"io"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// A pod's guest cannot be replaced, so a second one saves the files of a pod from another version. Commands can change
// or reach that guest, which gains them nothing: the host only reads their own files through it.

const (
	salvagePath   = stateFolder + "/salvage"
	salvageSocket = guestSocket + "-salvage"

	// A program that runs cannot be written, and one from an earlier try may still run.
	receiveSalvager = askForGuest + `rm -f ` + salvagePath + `
cat > ` + salvagePath + `
chmod 700 ` + salvagePath + `
echo installed`

	// The argument is the workspace. If a guest is running already, the new one ends and the relay finds that one.
	runSalvager = salvagePath + ` guest serve --root "$1" --state ` + stateFolder + ` --socket ` + salvageSocket + ` </dev/null >/dev/null 2>&1 &
exec ` + salvagePath + ` guest relay --socket ` + salvageSocket
)

// salvage is Connect for [provider.Spec.Salvage].
func (p *Provider) salvage(ctx context.Context, spec provider.Spec) (io.ReadWriteCloser, error) {
	if !spec.NoStart {
		guests, err := p.guests()
		if err != nil {
			return nil, err
		}
		spec.Report("saving a pod of another version", 0, 0)
		if err := p.upload(ctx, spec.ID, mainContainer, guests, receiveSalvager); err != nil {
			return nil, errs.Unavailable.Errorf("cannot put this version's guest into the pod %s/%s: %w", p.options.Namespace, spec.ID, cmp.Or(ctx.Err(), err))
		}
	}
	return p.execToGuest(ctx, spec.ID, "", "sh", "-c", runSalvager, "sh", spec.RealRoot(homeFor(spec.Root)))
}
