// Package doctor examines a machine, and reports each problem with its remedy. It changes no setting.
package doctor

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider/native"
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
	Name      string
	Candidate bool // the configuration names it, or lets auto choose it
	Check     func(context.Context) error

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

// A Finding is one fact. Detail and Remedy may have several lines.
type Finding struct {
	Status  Status `json:"status"`
	Subject string `json:"subject"`
	Detail  string `json:"detail"`
	Remedy  string `json:"remedy,omitempty"`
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
	report.OK = !slices.ContainsFunc(report.Sections, func(s Section) bool {
		return slices.ContainsFunc(s.Findings, func(f Finding) bool { return f.Status == Failed })
	})
	return report
}

// Write prints the report for a person. Remedies start at the margin, so that they can be pasted.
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
			if strings.Contains(f.Remedy, "\n") {
				fmt.Fprintf(w, "\n%s\n\n", text.Visible(f.Remedy))
			} else if f.Remedy != "" {
				fmt.Fprintf(w, layout, "", "", "Remedy: "+text.Visible(f.Remedy))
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
