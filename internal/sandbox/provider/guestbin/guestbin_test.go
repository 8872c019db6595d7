package guestbin

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

// program writes the headers of a Linux program with one segment.
func program(t *testing.T, path string, machine elf.Machine, segment elf.ProgType, body string) string {
	var file bytes.Buffer
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: 1, Phoff: 64, Ehsize: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	require.NoError(t, binary.Write(&file, binary.LittleEndian, header))
	require.NoError(t, binary.Write(&file, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	require.NoError(t, os.WriteFile(path, append(file.Bytes(), body...), 0o755))
	return path
}

func TestAStaticProgramIsItsOwnGuest(t *testing.T) {
	self := program(t, filepath.Join(t.TempDir(), "self"), elf.EM_X86_64, elf.PT_LOAD, "one")
	first, err := Find(self, "x86_64")
	require.NoError(t, err)
	assert.Equal(t, self, first.Path)

	second, err := Find(program(t, self, elf.EM_X86_64, elf.PT_LOAD, "two"), "amd64")
	require.NoError(t, err)
	assert.NotEqual(t, first.ID, second.ID)
}

func TestTheGuestBesideAProgram(t *testing.T) {
	folder := t.TempDir()
	self := program(t, filepath.Join(folder, "self"), elf.EM_AARCH64, elf.PT_INTERP, "")
	link, beside := filepath.Join(t.TempDir(), "link"), filepath.Join(folder, Prefix+"arm64")
	require.NoError(t, os.Symlink(self, link))
	refused := func(words string) {
		_, err := Find(link, "aarch64")
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, words)
		require.ErrorContains(t, err, "GOARCH=arm64 go build")
		assert.NotContains(t, err.Error(), "\n")
	}
	refused("there is none")
	require.NoError(t, os.WriteFile(beside, []byte("text"), 0o755))
	refused("not a Linux program")
	program(t, beside, elf.EM_X86_64, elf.PT_LOAD, "")
	refused("another architecture")
	program(t, beside, elf.EM_AARCH64, elf.PT_INTERP, "")
	refused("dynamically")

	program(t, beside, elf.EM_AARCH64, elf.PT_LOAD, "")
	found, err := Find(link, "aarch64")
	require.NoError(t, err)
	assert.Equal(t, Prefix+"arm64", filepath.Base(found.Path))

	_, err = Find("", "s390x")
	require.ErrorContains(t, err, Prefix+"s390x")
}
