package doctor

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/sandbox/provider/remote"
)

// A fix is a remedy in the form of a shell script. The report shows the very text that `doctor --fix` runs. A remedy that
// is the user's decision, such as trusting a file, showing a folder or deleting a sandbox, has no fix.

// withFix returns the finding with a fix, unless the script is "".
func (f Finding) withFix(script string) Finding {
	if script != "" {
		f.Remedy, f.Fix = "run `sandbox-mcp doctor --fix`, which asks and then runs this:", script
	}
	return f
}

// Fixable returns the findings that have a fix.
func (r Report) Fixable() (findings []Finding) {
	for _, section := range r.Sections {
		findings = append(findings, slices.DeleteFunc(slices.Clone(section.Findings), func(f Finding) bool { return f.Fix == "" })...)
	}
	return findings
}

// namespacesFix returns the script that lets this program make namespaces, or "" if no setting is in the way.
func namespacesFix(in Input) string {
	var steps []string
	blocks := native.FindBlocks(in.System)
	if len(blocks.Sysctls) > 0 {
		steps = append(steps, sysctlFix("namespaces", blocks.Sysctls...))
	}
	if blocks.AppArmor {
		file, profile := appArmorProfile(in.Binary)
		steps = append(steps, writeAndLoad("/etc/apparmor.d/"+file, profile, "apparmor_parser --replace"))
	}
	return strings.Join(steps, "\n")
}

// sysctlFix returns the script that makes kernel settings, now and at each boot.
func sysctlFix(topic string, settings ...string) string {
	return writeAndLoad("/etc/sysctl.d/60-sandbox-mcp-"+topic+".conf", strings.Join(settings, "\n")+"\n", "sysctl -p")
}

// writeAndLoad returns the script that writes a file of the system and runs a command on it, with one sudo.
func writeAndLoad(path, content, load string) string {
	script := fmt.Sprintf("sh -c 'cat >%[1]s && %[2]s %[1]s' <<'END'\n%[3]sEND", path, load, content)
	if os.Geteuid() == 0 {
		return script
	}
	return "sudo " + script
}

// packagedBinary is where the Debian package has the program.
const packagedBinary = "/usr/bin/sandbox-mcp"

// appArmorProfile returns the profile that lets one program make namespaces, and the name for its file. Each path has
// its own, so that two installations do not displace each other. Commands in a sandbox inherit the profile, but their
// seccomp filter refuses them new user namespaces.
func appArmorProfile(binary string) (file, profile string) {
	// An uploaded guest has another name after each upgrade, so its profile is for its whole folder.
	var wildcard string
	if remote.IsGuest(binary) {
		binary, wildcard = filepath.Dir(binary), "/*"
	}
	name, file := "sandbox-mcp", "usr.bin.sandbox-mcp"
	if binary != packagedBinary {
		sum := sha256.Sum256([]byte(binary))
		name = fmt.Sprintf("sandbox-mcp-%x", sum[:4])
		file = name
	}
	var pattern strings.Builder
	for _, b := range []byte(binary) {
		switch {
		case strings.IndexByte(`\"*?[]{}^`, b) >= 0:
			pattern.Write([]byte{'\\', b})
		case b < ' ' || b > '~':
			fmt.Fprintf(&pattern, `\x%02x`, b)
		default:
			pattern.WriteByte(b)
		}
	}
	return file, `# Lets sandbox-mcp make the user namespaces of its sandboxes, and changes nothing else.
abi <abi/4.0>,
include <tunables/global>

profile ` + name + ` "` + pattern.String() + wildcard + `" flags=(unconfined) {
  userns,
}
`
}
