package folder

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/folder/foldertest"
)

func TestEpochsDifferByBootOrDisk(t *testing.T) {
	now := Epoch{"boot", "7"}
	for encoded, same := range map[string]bool{"boot 7\n": true, "boot \n": true, "boot 8\n": false, "other 7\n": false, "boot ": false, "": false} {
		assert.Equal(t, same, now.is(encoded), "%q", encoded)
	}
}

func TestAnIndexOfAnotherEpochIsPassedOver(t *testing.T) {
	dir, file := t.TempDir(), filepath.Join(t.TempDir(), IndexFile)
	foldertest.Put(t, dir, "a", "content")
	x := NewIndex(dir)
	newShelf().scan(t, x, ScanOptions{})
	require.NoError(t, x.Save(t.Context(), file))
	saved, err := os.ReadFile(file)
	require.NoError(t, err)
	now := EpochOf(dir).encode()
	for epoch, loads := range map[string]bool{now: true, "another-boot 1\n": false} {
		data := bytes.Replace(saved[:len(saved)-crc32.Size], []byte(now), []byte(epoch), 1)
		require.NoError(t, os.WriteFile(file, binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data)), 0o600))
		x = NewIndex(dir)
		x.Load(file)
		assert.Equal(t, loads, x.root != nil, epoch)
	}
}
