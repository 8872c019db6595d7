package config

import (
	"os"
	"path/filepath"
	"slices"
)

// warnOfUnreadFiles looks for a file that was meant as a configuration but has the wrong name or place.
// Its author would believe that its policy holds.
func (l *Loaded) warnOfUnreadFiles() {
	read := func(role Role) bool { return slices.ContainsFunc(l.Files, func(f File) bool { return f.Role == role }) }
	look := func(folder, right string, names ...string) {
		for _, name := range names {
			path := filepath.Join(folder, name)
			if _, err := os.Lstat(path); err == nil && path != l.Places.ConfigFile {
				l.warn(origin{file: path}, "this file is not read; if it is a configuration, move it to %s", right)
			}
		}
	}
	if user := l.Places.UserFile; user != "" && !read(RoleUser) {
		look(filepath.Dir(user), user, "config.json", "config.toml", "config.yaml.txt", productName+".yaml")
	}
	if l.Places.ConfigFile != "" {
		return
	}
	right := filepath.Join(l.Places.Project, productName+".yaml")
	if !read(RoleProject) {
		look(l.Places.Project, right, "."+productName+".yaml", "."+productName+".yml", productName+".json", productName+".yaml.txt", "sandbox_mcp.yaml")
	}
	for folder := l.Places.Start; folder != "" && folder != "."; folder = filepath.Dir(folder) {
		look(filepath.Join(l.Places.Project, folder), right, productName+".yaml", productName+".yml")
	}
}
