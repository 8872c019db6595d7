package gitrepo

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"syscall"

	"sandbox-mcp/internal/files/ignore"
)

const (
	// indexSample is about how many entries of an index are compared with a folder.
	indexSample = 200
	// inodeOffset is where [ignore.IndexEntry.Stat] has the inode.
	inodeOffset = 20
)

// isSeparate reports whether gitDir was made for checkout with --separate-git-dir, which records no way back.
func isSeparate(gitDir, checkout string) bool {
	settings, _ := parseConfig(readHostFile(gitDir + "/config"))
	return filepath.Base(gitDir) != ".git" && settings.core("bare") == "false" && settings.core("worktree") == "" && indexes(gitDir, checkout)
}

// indexes reports whether most of the files in a repository's index are, by their inodes, those of checkout. Git
// writes that only where it has worked, and whoever merely planted a .git file cannot.
func indexes(gitDir, checkout string) bool {
	if info, err := os.Stat(gitDir + "/index"); err != nil || !info.Mode().IsRegular() || info.Size() > maxStored {
		return false
	}
	data, _ := os.ReadFile(gitDir + "/index") // What cannot be read has no entries.
	entries := ignore.IndexEntries(data)
	votes := 0
	for i := 0; i < len(entries); i += len(entries)/indexSample + 1 {
		path := filepath.Join(checkout, entries[i].Name)
		var st syscall.Stat_t
		// A link on the way could lead to the repository's real files.
		if syscall.Lstat(path, &st) == nil && uint32(st.Ino) == binary.BigEndian.Uint32(entries[i].Stat[inodeOffset:]) &&
			resolved(filepath.Dir(path)) == filepath.Dir(path) {
			votes++
		} else {
			votes--
		}
	}
	return votes > 0
}
