package tree_test

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

func sample() tree.Tree {
	return tree.Tree{
		{Name: "d", Kind: tree.Dir, Mode: 1, MTime: -1, Size: 2, Count: 3},
		{Name: "f", Kind: tree.File, Mode: 0o644, MTime: 4, Size: 5},
		{Name: "\xff", Kind: tree.Link, Target: "/"},
	}
}

// Stored hashes depend on these bytes.
func TestTheEncodingIsFixed(t *testing.T) {
	zero := strings.Repeat("00", 32)
	require.Equal(t, "01"+"02026402010406"+zero+"010266c806080a"+zero+"0302ff0000022f", hex.EncodeToString(sample().Encode()))
	decoded, err := tree.Decode(sample().Encode())
	require.NoError(t, err)
	require.Equal(t, sample(), decoded)
}

func TestDecodeRefuses(t *testing.T) {
	whole := sample().Encode()
	bad := [][]byte{nil, {2}, whole[:len(whole)-1], whole[:10], append(sample().Encode(), 0), {1, 3, 0x82, 0, 'l', 0, 0, 2, '/'}}
	for _, spoil := range []func(tree.Tree){
		func(t tree.Tree) { t[0].Name = ".." },
		func(t tree.Tree) { t[0].Name = "a/b" },
		func(t tree.Tree) { t[0].Name = "f" },
		func(t tree.Tree) { t[0].Name = "g" },
		func(t tree.Tree) { t[0].Kind = 9 },
		func(t tree.Tree) { t[0].Mode = 0o10000 },
		func(t tree.Tree) { t[1].Size = -1 },
		func(t tree.Tree) { t[0].Size, t[1].Size = 1<<56, 1<<56 },
		func(t tree.Tree) { t[2].Target = "" },
		func(t tree.Tree) { t[2].Target = "a\x00" },
	} {
		spoiled := sample()
		spoil(spoiled)
		bad = append(bad, spoiled.Encode())
	}
	for _, data := range bad {
		_, err := tree.Decode(data)
		require.ErrorIs(t, err, errs.Corrupt, "%x", data)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(sample().Encode())
	f.Add(tree.Tree{}.Encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		decoded, err := tree.Decode(data)
		if err != nil {
			require.ErrorIs(t, err, errs.Corrupt)
			return
		}
		require.Equal(t, data, decoded.Encode())
		for _, e := range decoded {
			require.True(t, tree.ValidName(e.Name))
			require.Equal(t, e, decoded.Find(e.Name))
		}
	})
}
