package gitrepo

import (
	_ "embed" // for the script
	"maps"
	"slices"
)

//go:embed lfs.sh
var lfsScript []byte

func (s setting) isLFS() bool { return s.section == "filter" && s.subsection == "lfs" }

// UsesLFS reports whether the settings have git run git-lfs.
func (s Settings) UsesLFS() bool { return slices.ContainsFunc(s.config, setting.isLFS) }

// WithoutLFS returns the settings for a sandbox that has no git-lfs. A script takes the place of its filter.
func (s Settings) WithoutLFS() Settings {
	const script = ProgramsFolder + "/lfs"
	s.config = slices.DeleteFunc(slices.Clone(s.config), setting.isLFS)
	s.fallback = config{
		newSetting("filter.lfs.clean", `sh "$HOME"/`+script+" clean %f"),
		newSetting("filter.lfs.smudge", `sh "$HOME"/`+script+" smudge %f"),
		newSetting("filter.lfs.required", "true"),
	}
	s.Programs = maps.Clone(s.Programs)
	s.Programs[script] = Program{lfsScript, 0o755}
	return s
}
