// Package guestbin finds the executable that a provider copies into a container to be its guest.
// What it returns is a static Linux program of the architecture asked for, so it runs in any image.
// A program that cannot be its own guest builds one if it carries its source, and else looks beside itself.
package guestbin

import (
	"cmp"
	"crypto/sha256"
	"debug/buildinfo"
	"debug/elf"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"sandbox-mcp/internal/support/errs"
)

const (
	// Prefix and an architecture make the name of a guest that lies beside the program.
	Prefix = "sandbox-mcp-guest-linux-"

	idLength = 16
	// running names this program's file on Linux, even after an upgrade has replaced it.
	running = "/proc/self/exe"
)

// A Binary is a guest's executable on this machine.
type Binary struct {
	Path string
	Size int64
	ID   string // hex digits that differ between builds
}

// Arch gives Go's name for an architecture that may be spelled as uname prints it.
func Arch(name string) string {
	switch name {
	case "x86_64":
		return "amd64"
	case "aarch64":
		return "arm64"
	}
	return name
}

// Find returns program if it can be the guest on arch, or else the guest beside it. An empty program is this
// one, and if that carries its source, Find builds the guest, which takes about a minute the first time.
// If there is no guest, the error is errs.Unavailable and says how to get one.
func Find(program, arch string) (Binary, error) {
	arch = Arch(arch)
	file := program
	if program == "" {
		var err error
		if program, err = os.Executable(); err != nil {
			return Binary{}, errs.Unavailable.Errorf("cannot find this program's own file, to copy it into the sandbox: %w", err)
		}
		file = running
	}
	if b, err := inspect(file, arch); err == nil {
		return b, nil
	}
	if file != running || machine(arch) == elf.EM_NONE {
		return beside(program, arch)
	}
	builder, err := ownBuilder()
	if err != nil {
		return Binary{}, err
	}
	if builder == nil {
		return beside(program, arch)
	}
	return builder.guest(arch)
}

// beside returns the guest for arch that is in the folder of program, or of the file that it links to.
func beside(program, arch string) (Binary, error) {
	path := filepath.Join(filepath.Dir(program), Prefix+arch)
	b, err := inspect(path, arch)
	if target, unresolved := filepath.EvalSymlinks(program); errors.Is(err, fs.ErrNotExist) && unresolved == nil {
		path = filepath.Join(filepath.Dir(target), Prefix+arch)
		b, err = inspect(path, arch)
	}
	if err == nil {
		own, _ := buildinfo.ReadFile(program) // A build need not say what it was made from.
		guest, _ := buildinfo.ReadFile(path)
		if !otherCommit(own, guest) {
			return b, nil
		}
		err = fmt.Errorf("%s was built from another commit", path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = errors.New("there is none")
	}
	return Binary{}, errs.Unavailable.Errorf("the sandbox needs a static linux/%[1]s build of this program, and %[2]w; "+
		"install this program with `go install -tags source`, so that it builds one itself, or in the source folder, run: "+
		"CGO_ENABLED=0 GOOS=linux GOARCH=%[1]s go build -o %[3]s ./cmd/sandbox-mcp", arch, err, path)
}

// otherCommit reports whether two builds are known to come from different commits. Either may be nil.
func otherCommit(a, b *buildinfo.BuildInfo) bool {
	commit := func(build *buildinfo.BuildInfo) string {
		for _, setting := range cmp.Or(build, &buildinfo.BuildInfo{}).Settings {
			if setting.Key == "vcs.revision" {
				return setting.Value
			}
		}
		return ""
	}
	return commit(a) != "" && commit(b) != "" && commit(a) != commit(b)
}

func inspect(path, arch string) (Binary, error) {
	file, err := os.Open(path)
	if err != nil {
		return Binary{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return Binary{}, err
	}
	program, err := elf.NewFile(file)
	if err != nil {
		return Binary{}, fmt.Errorf("%s is not a Linux program", path)
	}
	if program.Machine != machine(arch) {
		return Binary{}, fmt.Errorf("%s is for another architecture", path)
	}
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			return Binary{}, fmt.Errorf("%s is linked dynamically", path)
		}
	}
	id, err := identify(program, file)
	return Binary{Path: path, Size: info.Size(), ID: id}, err
}

// identify digests the build's id, which covers the content, to spare reading a large file. A build
// that has none is read whole.
func identify(program *elf.File, whole io.Reader) (string, error) {
	if note := program.Section(".note.go.buildid"); note != nil && note.Size > 2*idLength {
		whole = note.Open()
	}
	digest := sha256.New()
	if _, err := io.Copy(digest, whole); err != nil {
		return "", err
	}
	return hex.EncodeToString(digest.Sum(nil))[:idLength], nil
}

func machine(arch string) elf.Machine {
	switch arch {
	case "amd64":
		return elf.EM_X86_64
	case "arm64":
		return elf.EM_AARCH64
	case "riscv64":
		return elf.EM_RISCV
	case "ppc64le":
		return elf.EM_PPC64
	case "s390x":
		return elf.EM_S390
	}
	return elf.EM_NONE
}
