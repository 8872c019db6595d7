// Package doctor examines a machine, and reports each problem with its remedy. It changes no setting.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/text"
)

// Input is what the examination starts from.
type Input struct {
	Places config.Places

	// Config is nil if it did not load, and ConfigError then says why.
	Config      *config.Loaded
	ConfigError error

	// Providers are all checked. The first that works among the candidates is the one that would be used.
	Providers []Provider

	Binary string // this program's real path, for the AppArmor profile
	System fs.FS  // the root folder, for /proc
}

// A Provider is one place to run sandboxes.
type Provider struct {
	Name       string
	Candidate  bool // the configuration names it, or lets auto choose it
	Unisolated bool
	Slow       bool // its first check may have to build the guest, and send it across a network
	Check      func(context.Context) error

	// Image, if not nil, returns the image that a new sandbox would get, and a clause that can follow "because".
	Image func() (name, why string, _ error)

	// Inspect, if not nil, tries a sandbox. It is called only for the provider that would be used.
	Inspect func(context.Context) (native.Inspection, error)
}

// A Report is the result of an examination.
type Report struct {
	OK       bool      `json:"ok"`                 // nothing has failed
	Provider string    `json:"provider,omitempty"` // the one that would be used
	Sections []Section `json:"sections"`
}

// A Section holds the findings on one topic.
type Section struct {
	Title    string    `json:"title"`
	Findings []Finding `json:"findings"`
}

// A Finding is one fact. Detail and Fix may have several lines.
type Finding struct {
	Status  Status `json:"status"`
	Subject string `json:"subject"`
	Detail  string `json:"detail"`
	Remedy  string `json:"remedy,omitempty"`
	Fix     string `json:"fix,omitempty"` // a shell script that carries out the remedy
}

// A Status says how much a finding matters.
type Status string

// The statuses.
const (
	OK      Status = "ok"
	Note    Status = "note"    // something that this configuration does not need is missing
	Warning Status = "warning" // sandboxes run, but less well than they could
	Failed  Status = "failed"  // sandboxes cannot run
)

// Run examines the machine.
func Run(ctx context.Context, in Input) Report {
	chosen, providers := checkProviders(ctx, in)
	report := Report{Provider: chosen.Name, Sections: []Section{{"Providers", providers}}}
	if chosen.Check != nil {
		report.Sections = append(report.Sections, Section{"In a sandbox", checkSandbox(ctx, in, chosen)})
	}
	report.Sections = append(report.Sections,
		Section{"Machine", append(checkInotify(in.System), checkDisk(in.Places.StateDir)...)},
		Section{"Configuration", checkConfig(in)})
	if in.Config != nil && in.Config.Config.Workspace.Source.Path != "" && in.Config.CheckProject() == nil && !chosen.Unisolated {
		if needs := checkProject(in.Config, chosen.Inspect != nil); len(needs) > 0 {
			report.Sections = append(report.Sections, Section{"What the project needs from outside", needs})
		}
	}
	report.OK = !slices.ContainsFunc(report.Sections, func(s Section) bool {
		return slices.ContainsFunc(s.Findings, func(f Finding) bool { return f.Status == Failed })
	})
	return report
}

// Write prints the report for a person. Fixes start at the margin, so that they can be pasted.
func (r Report) Write(w io.Writer) {
	const layout = "  %-8s %-18s %s\n"
	for _, section := range r.Sections {
		fmt.Fprintln(w, section.Title)
		for _, f := range section.Findings {
			status, subject := f.Status, text.Line(f.Subject)
			for line := range strings.SplitSeq(f.Detail, "\n") {
				fmt.Fprintf(w, layout, status, subject, text.Visible(line))
				status, subject = "", ""
			}
			if f.Remedy != "" {
				fmt.Fprintf(w, layout, "", "", "Remedy: "+text.Visible(f.Remedy))
			}
			if f.Fix != "" {
				fmt.Fprintf(w, "\n%s\n\n", text.Visible(f.Fix))
			}
		}
		fmt.Fprintln(w)
	}
	if r.OK {
		fmt.Fprintf(w, "Ready: sandboxes would use the provider %s.\n", r.Provider)
	} else {
		fmt.Fprintln(w, "Not ready: mend what is marked as failed.")
	}
}

func checkConfig(in Input) (findings []Finding) {
	err := in.Places.CheckProject()
	if in.Config != nil {
		err = in.Config.CheckProject()
	}
	if err != nil {
		findings = append(findings, Finding{Status: Warning, Subject: "project", Detail: err.Error()})
	} else {
		findings = append(findings, Finding{Status: OK, Subject: "project", Detail: in.Places.Project})
	}
	if in.Config == nil {
		return append(findings, Finding{Status: Failed, Subject: "files", Detail: in.ConfigError.Error()})
	}
	if len(in.Config.Files) == 0 {
		findings = append(findings, Finding{Status: OK, Subject: "files", Detail: "none; the defaults apply"})
	}
	for _, file := range in.Config.Files {
		f := Finding{Status: OK, Subject: string(file.Role) + " file", Detail: file.Path}
		if !file.Trusted {
			f.Status, f.Detail = Note, file.Path+" is not trusted, so it can only tighten the policy"
			f.Remedy = "read it, and run `sandbox-mcp trust`"
		}
		findings = append(findings, f)
	}
	for _, warning := range in.Config.Warnings {
		findings = append(findings, Finding{Status: Warning, Subject: "setting", Detail: warning})
	}
	return append(findings, checkSecrets(in.Config.Config.Workspace.Secrets)...)
}

// check keeps an engine that does not answer from holding up the report.
func (p Provider) check(ctx context.Context) error {
	timeout := 15 * time.Second
	if p.Slow {
		timeout = 5 * time.Minute
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return p.Check(ctx)
}

func checkProviders(ctx context.Context, in Input) (chosen Provider, findings []Finding) {
	failures := make([]error, len(in.Providers))
	var checks sync.WaitGroup
	for i, p := range in.Providers {
		checks.Go(func() { failures[i] = p.check(ctx) })
	}
	checks.Wait()

	for i, p := range in.Providers {
		if p.Candidate && failures[i] == nil && chosen.Check == nil {
			chosen = p
		}
	}
	for i, p := range in.Providers {
		f := Finding{Status: OK, Subject: p.Name, Detail: "works"}
		switch err := failures[i]; {
		case err != nil:
			f.Status, f.Detail = Note, err.Error()
			if p.Candidate && chosen.Check == nil {
				f.Status = Failed
			}
			if p.Name == config.ProviderNative {
				f = f.withFix(namespacesFix(in))
			}
		case p.Name == chosen.Name && p.Unisolated:
			f.Status, f.Detail = Warning, "would be used, with no isolation: commands have your rights, files and network"
			f.Remedy = "set `provider: auto`"
			if p.Name == config.ProviderCommand {
				f.Detail, f.Remedy = "would be used, and counts as having no isolation", "if your programs do isolate, set `command.isolated: true`"
			}
		case p.Unisolated:
			f.Detail = "works, with no isolation; used only if named"
		case p.Name == chosen.Name:
			f.Detail = "works, and would be used"
		}
		findings = append(findings, f)
	}
	return chosen, findings
}

func checkSandbox(ctx context.Context, in Input, p Provider) []Finding {
	var asked provider.Resources
	if in.Config != nil {
		r := in.Config.Config.Resources
		asked = provider.Resources{Memory: int64(r.Memory), CPUs: r.CPUs, PIDs: r.PIDs}
	}
	switch {
	case p.Name == config.ProviderLocal:
		return []Finding{{Status: Note, Subject: "limits", Detail: "none: this provider enforces no limit"}}
	case p.Inspect == nil:
		findings := []Finding{
			{Status: OK, Subject: "limits asked for", Detail: describeLimits(asked) + "; `sandbox-mcp info` shows those in force"},
			checkImage(p),
		}
		if service.Providers.Get(p.Name).Properties.Hosted {
			findings = append(findings, Finding{Status: Note, Subject: "hosted", Detail: "only the token was tried\n" +
				"each sandbox rents a machine, and sends it the whole project, ignored files included"})
		}
		return findings
	}
	found, err := p.Inspect(ctx)
	if err != nil {
		return []Finding{{Status: Failed, Subject: "trial sandbox", Detail: err.Error()}}
	}
	findings := []Finding{
		{Status: OK, Subject: "limits in force", Detail: describeLimits(found.Limits)},
		{Status: OK, Subject: "toolchains", Detail: strings.Join(append([]string{"the system's folders"}, found.Toolchains...), "\n")},
		{Status: OK, Subject: "warm caches", Detail: linesOrNone(found.Caches)},
		{Status: OK, Subject: "generated settings", Detail: linesOrNone(found.Settings)},
	}
	for _, note := range found.Notes {
		findings = append(findings, Finding{Status: Warning, Subject: p.Name, Detail: note})
	}
	return findings
}

func checkImage(p Provider) Finding {
	if p.Image == nil {
		return Finding{Status: OK, Subject: "toolchains", Detail: "those of that machine"}
	}
	name, why, err := p.Image()
	if err != nil {
		return Finding{Status: Failed, Subject: "image", Detail: err.Error()}
	}
	return Finding{Status: OK, Subject: "image", Detail: name + ", because " + why}
}

func describeLimits(r provider.Resources) string { return cmp.Or(service.Limits(r).String(), "none") }

func linesOrNone(items []string) string { return cmp.Or(strings.Join(items, "\n"), "none") }

// checkSecrets only warns, since the server may have a variable that this shell lacks.
func checkSecrets(secrets map[string]config.Secret) (findings []Finding) {
	for _, name := range slices.Sorted(maps.Keys(secrets)) {
		if _, err := secrets[name].Resolve(); err != nil {
			findings = append(findings, Finding{Status: Warning, Subject: "secret " + name, Detail: err.Error()})
		}
	}
	return findings
}

const (
	// A watch covers one folder, and a large project has some tens of thousands.
	enoughWatches   = 65_536
	enoughInstances = 128

	enoughSpace  = 2 << 30
	leastSpace   = 16 << 20
	enoughInodes = 100_000
)

// sysctl returns a number from /proc/sys, or -1 if this system has none of that name.
func sysctl(system fs.FS, name string) int64 {
	content, _ := fs.ReadFile(system, "proc/sys/"+name)
	value, err := strconv.ParseInt(strings.TrimSpace(string(content)), 10, 64)
	if err != nil {
		return -1
	}
	return value
}

func checkInotify(system fs.FS) (findings []Finding) {
	for _, limit := range []struct {
		name   string
		enough int64
	}{{"watches", enoughWatches}, {"instances", enoughInstances}} {
		value := sysctl(system, "fs/inotify/max_user_"+limit.name)
		if value < 0 {
			continue
		}
		f := Finding{Status: OK, Subject: "inotify " + limit.name, Detail: strconv.FormatInt(value, 10)}
		if value < limit.enough {
			f.Status, f.Detail = Warning, f.Detail+"; where they run out, each call scans the whole workspace"
			f = f.withFix(sysctlFix("inotify-"+limit.name, fmt.Sprintf("fs.inotify.max_user_%s=%d", limit.name, 8*limit.enough)))
		}
		findings = append(findings, f)
	}
	return findings
}

const moveState = "choose another folder with --state-dir or SANDBOX_MCP_STATE_DIR"

// checkDisk looks at the state folder, or at the folder in which it would be made.
func checkDisk(stateDir string) []Finding {
	dir := stateDir
	info, err := os.Stat(dir)
	for errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
		info, err = os.Stat(dir)
	}
	if err == nil && !info.IsDir() {
		err = unix.ENOTDIR
	}
	if err == nil {
		err = unix.Access(dir, unix.W_OK|unix.X_OK)
	}
	var disk unix.Statfs_t
	if err == nil {
		err = unix.Statfs(dir, &disk)
	}
	if err != nil {
		return []Finding{{Status: Failed, Subject: "state folder", Detail: fmt.Sprintf("cannot write to %s: %v", dir, err), Remedy: moveState}}
	}
	folder := Finding{Status: OK, Subject: "state folder", Detail: stateDir}
	if dir == stateDir && info.Mode()&0o077 != 0 {
		folder.Status, folder.Detail = Warning, stateDir+" is open to other users"
		folder = folder.withFix("chmod 700 " + text.Quote(stateDir))
	}
	return []Finding{folder, checkSpace(int64(disk.Bavail)*int64(disk.Bsize), disk.Ffree, disk.Files)} //nolint:unconvert // Its type differs between systems.
}

// checkSpace checks the free bytes and inodes. A file system that makes inodes as needed reports a total of 0.
func checkSpace(bytes int64, inodes, totalInodes uint64) Finding {
	f := Finding{Status: Warning, Subject: "disk", Detail: text.Size(bytes) + " free"}
	f.Remedy = "remove sandboxes with `sandbox-mcp rm` and run `sandbox-mcp gc`, or " + moveState
	switch {
	case bytes < leastSpace:
		f.Status = Failed
	case totalInodes > 0 && inodes < enoughInodes:
		f.Detail += fmt.Sprintf(", but room for only %d more files", inodes)
	case bytes >= enoughSpace:
		f.Status, f.Remedy = OK, ""
	}
	return f
}
