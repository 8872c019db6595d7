package cli

import (
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set when a release is linked: -X sandbox-mcp/internal/cli.release=VERSION.
var release string

// A version says which build this is.
type version struct {
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func buildVersion() version {
	v := version{Version: "devel", Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		if info.Main.Version != "" && info.Main.Version != "(devel)" {
			v.Version = info.Main.Version
		}
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				v.Commit = setting.Value
			}
		}
	}
	if release != "" {
		v.Version = release
	}
	return v
}

func newVersionCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  sandbox-mcp version --json",
		Args:    needs(0, 0),
		RunE: func(*cobra.Command, []string) error {
			v := buildVersion()
			return g.show(v, func(w io.Writer) { fmt.Fprintf(w, "%s %s (%s, %s)\n", program, v.Version, v.Go, v.Platform) })
		},
	}
}
