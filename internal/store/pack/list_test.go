package pack

import (
	"bytes"
	"io"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

func TestAListOfSeveralFrames(t *testing.T) {
	const size = 1 << 30
	var (
		codec  Codec
		frames bytes.Buffer
		chunks []tree.Hash
	)
	for i := range chunksPerFrame + 1 {
		chunks = append(chunks, tree.Sum([]byte(strconv.Itoa(i))))
	}
	hash := tree.Sum([]byte("whole"))
	require.NoError(t, codec.EncodeList(&frames, hash, size, chunks))
	read := func(stored []byte, hash tree.Hash, size int64) ([]tree.Hash, error) {
		r := codec.NewReader(io.NopCloser(bytes.NewReader(stored)), hash, size)
		defer r.Close()
		return r.Chunks()
	}
	got, err := read(frames.Bytes(), hash, size)
	require.NoError(t, err)
	require.Equal(t, chunks, got)

	_, err = read(frames.Bytes(), chunks[0], size)
	require.ErrorIs(t, err, errs.Corrupt, "another object's")
	_, err = read(frames.Bytes(), hash, size+1)
	require.ErrorIs(t, err, errs.Corrupt, "another size")
	_, err = read(frames.Bytes()[:frames.Len()-headerSize-listHeaderSize-hashSize], hash, size)
	require.ErrorIs(t, err, errs.Corrupt, "without its last frame")
}
