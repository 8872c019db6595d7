package mask

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"sandbox-mcp/test/testenv/property"
)

func TestAWordIsMaskedOnlyInItsPlace(t *testing.T) {
	m := New(Between("PASS=", "root", ""), Between("//me:", "root", "@"))
	const plain = "root PASS=root x://me:root@root"
	for size := 1; size <= len(plain); size++ {
		var out strings.Builder
		w := &Writer{Masker: m, To: &out}
		for rest := plain; rest != ""; rest = rest[min(size, len(rest)):] {
			_, err := w.Write([]byte(rest[:min(size, len(rest))]))
			require.NoError(t, err)
		}
		require.NoError(t, w.Flush())
		assert.Equal(t, "root PASS=*** x://me:***@root", out.String())
		assert.True(t, w.Found)
	}
}

func TestWhatACutLeavesOfASecretIsMasked(t *testing.T) {
	const line = "start 0123456789abcdef end"
	m := New("0123456789abcdef")
	for from := range len(line) {
		for to := from; to <= len(line); to++ {
			shown := m.MaskCut("…" + line[from:to] + "…")
			assert.NotRegexp(t, `[0-9a-f]{4}`, shown, line[from:to])
		}
	}
	assert.Equal(t, "start ***… 0123 …*** end", m.MaskCut("start 01234… 0123 …cdef end"))
}

func TestUnmask(t *testing.T) {
	m := New("first1", "second2", "upper\nlower")
	const two = "A=first1\nB=second2\n"
	for _, c := range []struct{ original, edited, want string }{
		{two, "B=***\nN=1\nA=***\n", "B=second2\nN=1\nA=first1\n"},
		{two, "# A=***\nexport B = \"***\"", "# A=first1\nexport B = \"second2\""},
		{two, "C=***\nB=***\n", "C=first1\nB=second2\n"},
		{two, "A=new\nB=***\n", "A=new\nB=second2\n"},
		{two, "A=******\nB=*******\n", two},
		{two, "A=***\nB=***\n# ***\n", two + "# ***\n"},
		{two, "C=***\n", ""},
		{"A=first1\nA=second2\n", "A=***\n", ""},
		{"U=x://u:first1@old\r\n", "U=x://u:***@new\n", "U=x://u:first1@new\n"},
		{"***\nK=upper\nlower\n***\n", "T\n***\nK=***\n***\n***\n", "T\n***\nK=upper\nlower\n***\n"},
		{"plain", "***", "***"},
	} {
		got, _, ok := m.Unmask(c.original, c.edited)
		if assert.Equal(t, c.want != "", ok, c.edited) && ok {
			assert.Equal(t, c.want, got)
		}
	}
}

func TestUnmaskingWhatWasShownGivesTheOriginal(t *testing.T) {
	m := New("first1", "second2", "upper\nlower", "z", Between("P=", "root", ""))
	pieces := rapid.SampledFrom([]string{"first1", "second2", "upper\nlower", "z", "P=", "root", "*", "***", "\n", " ", "#", "A="})
	property.Check(t, func(t *rapid.T) {
		original := strings.Join(rapid.SliceOf(pieces).Draw(t, "pieces"), "")
		got, _, ok := m.Unmask(original, m.Mask(original))
		require.True(t, ok)
		require.Equal(t, original, got)
	})
}

func TestMasker(t *testing.T) {
	m := New("abcd\n", "", "cdef").With(`p"w &`, "-----\nfirst-line-of-a-key\n}")
	for in, out := range map[string]string{
		"x abcd y": "x *** y", "abcdef": "***", "abcdabcd": "******", `p\"w \u0026 p%22w+%26`: "*** ***", "first-line-of-a-key }": "*** }", "abc": "abc",
	} {
		assert.Equal(t, out, m.Mask(in))
	}
	assert.Nil(t, New("", " "))
	masked, held := New().Split("abcd")
	assert.Equal(t, "abcd", masked+New().Mask(held))
}

func TestMaskingAStreamEqualsMaskingTheWhole(t *testing.T) {
	letters := rapid.SampledFrom([]rune("ab"))
	property.Check(t, func(t *rapid.T) {
		m := New(rapid.SliceOfN(rapid.StringOfN(letters, 1, 5, -1), 1, 3).Draw(t, "secrets")...)
		pieces := rapid.SliceOf(rapid.StringOfN(letters, 0, 4, -1)).Draw(t, "pieces")
		var out, masked, held string
		for _, piece := range pieces {
			masked, held = m.Split(held + piece)
			out += masked
		}
		require.Equal(t, m.Mask(strings.Join(pieces, "")), out+m.Mask(held))
	})
}
