package remote

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyOldGuestsArePruned(t *testing.T) {
	const day = 24 * time.Hour
	id := func(digit string) string { return strings.Repeat(digit, 16) }
	for name, c := range map[string]struct{ kept, removed map[string]time.Duration }{
		"the last three stay": {
			kept:    map[string]time.Duration{id("1"): day, id("2"): 2 * day, id("3"): 300 * day, "notes.txt": 400 * day},
			removed: map[string]time.Duration{id("4"): 301 * day, id("5") + ".PART": 302 * day},
		},
		"those in use stay": {
			kept:    map[string]time.Duration{id("1"): 0, id("2"): 0, id("3"): 0, id("4"): time.Minute, id("5") + ".PART": time.Minute},
			removed: map[string]time.Duration{id("6"): day},
		},
	} {
		t.Run(name, func(t *testing.T) {
			folder, now := filepath.Join(t.TempDir(), GuestsFolder), time.Now()
			require.NoError(t, os.Mkdir(folder, 0o700))
			for _, files := range []map[string]time.Duration{c.kept, c.removed} {
				for file, age := range files {
					require.NoError(t, os.WriteFile(filepath.Join(folder, file), nil, 0o600))
					require.NoError(t, os.Chtimes(filepath.Join(folder, file), now, now.Add(-age)))
				}
			}
			pruneGuests(folder, now)
			for file := range c.kept {
				assert.FileExists(t, filepath.Join(folder, file))
			}
			for file := range c.removed {
				assert.NoFileExists(t, filepath.Join(folder, file))
			}
		})
	}
}
