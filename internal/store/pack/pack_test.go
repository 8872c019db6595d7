package pack

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

func encode(tb testing.TB, c *Codec, content []byte) []byte {
	var frames bytes.Buffer
	require.NoError(tb, c.Encode(&frames, content, Normal))
	return frames.Bytes()
}

func decode(c *Codec, frames io.Reader, content []byte) ([]byte, error) {
	r := c.NewReader(io.NopCloser(frames), tree.Sum(content), int64(len(content)))
	defer r.Close()
	return io.ReadAll(r)
}

func TestEveryFlipAndCutIsFound(t *testing.T) {
	var c Codec
	for _, content := range [][]byte{[]byte("plain"), bytes.Repeat([]byte("two frames"), FrameSize/8)} {
		frames := encode(t, &c, content)
		for i := range frames {
			flipped := bytes.Clone(frames)
			flipped[i] ^= 1 << (i % 8)
			for _, spoiled := range [][]byte{flipped, frames[:i]} {
				got, err := decode(&c, bytes.NewReader(spoiled), content)
				require.ErrorIs(t, err, errs.Corrupt)
				require.Less(t, len(got), len(content))
				require.True(t, bytes.HasPrefix(content, got))
			}
		}
	}
}

func TestGoodFramesOfAnotherObjectAreRefused(t *testing.T) {
	var c Codec
	for _, other := range []string{"two", "longer"} {
		got, err := decode(&c, bytes.NewReader(encode(t, &c, []byte(other))), []byte("one"))
		require.ErrorIs(t, err, errs.Corrupt)
		require.Empty(t, got)
	}
}

func TestABrokenDownloadIsNotDamage(t *testing.T) {
	source := classified{Reader: iotest.ErrReader(io.ErrUnexpectedEOF), explain: diskError}
	_, err := decode(new(Codec), source, []byte("x"))
	require.Equal(t, errs.Unavailable, errs.ClassOf(err))
	require.NotErrorIs(t, err, errs.Corrupt)
}

func TestWriterAgreesWithASlice(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	chance, bucket := rand.New(source), Folder(filepath.Join(t.TempDir(), "packs"))
	w := NewWriter(bucket, "p")
	var model []byte
	check := func(open func(start, length int64) io.ReadCloser) {
		start := chance.IntN(len(model) + 1)
		length := chance.IntN(len(model)-start+1) >> chance.IntN(12)
		r := open(int64(start), int64(length))
		defer r.Close()
		got, err := io.ReadAll(r)
		require.NoError(t, err)
		require.True(t, bytes.Equal(model[start:start+length], got))
	}
	fromWriter := func(start, length int64) io.ReadCloser { return w.Open(t.Context(), start, length) }
	for range 60 {
		part := make([]byte, chance.IntN(FrameSize))
		_, _ = source.Read(part)
		_, err := w.Write(part)
		require.NoError(t, err)
		if model = append(model, part...); chance.IntN(4) == 0 {
			model = model[:max(0, len(model)-chance.IntN(2*FrameSize))]
			w.Rewind(int64(len(model)))
		}
		check(fromWriter)
	}
	inline, err := w.Seal(t.Context())
	require.NoError(t, err)
	require.Nil(t, inline)
	cached := ReadAhead(bucket)
	for range 40 {
		check(fromWriter)
		check(func(start, length int64) io.ReadCloser {
			r, err := cached.Open(t.Context(), "p", start, length)
			require.NoError(t, err)
			return r
		})
	}
	sizes, err := bucket.List(t.Context())
	require.NoError(t, err)
	require.Equal(t, map[string]int64{"p": int64(len(model))}, sizes)
	require.NoError(t, w.Discard(t.Context()))
	_, err = cached.Open(t.Context(), "other", 0, 1)
	require.ErrorIs(t, err, ErrMissing)
}

// FuzzReader offers any bytes as an object's frames. It also offers them as the payload of a frame with
// a good checksum, which a fuzzer would never find by itself.
func FuzzReader(f *testing.F) {
	var c Codec
	for _, content := range []string{"", "plain", strings.Repeat("compressed", 100)} {
		frames := encode(f, &c, []byte(content))
		f.Add(frames, []byte(content), byte(encodingPlain))
		f.Add(frames[min(headerSize, len(frames)):], []byte(content), byte(encodingMinLZ))
	}
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0x07}, []byte("claims 2 GB"), byte(encodingMinLZ))
	f.Fuzz(func(t *testing.T, data, content []byte, encoding byte) {
		body := append(append(binary.LittleEndian.AppendUint32(nil, uint32(len(data))), encoding), data...)
		framed := append(binary.LittleEndian.AppendUint32(nil, crc32.ChecksumIEEE(body)), body...)
		for _, frames := range [][]byte{data, framed} {
			if got, err := decode(&c, bytes.NewReader(frames), content); err != nil {
				require.ErrorIs(t, err, errs.Corrupt)
			} else {
				require.True(t, bytes.Equal(content, got))
			}
		}
		got, err := decode(&c, bytes.NewReader(encode(t, &c, data)), data)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
	})
}
