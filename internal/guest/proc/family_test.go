package proc

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestMembers(t *testing.T) {
	const base = 1 << 25 // above every real id
	const owner, other tag = 1 << 40, 1 << 41
	self := os.Getpid()
	ownSession, _ := unix.Getsid(0)
	tasks := []task{
		{pid: self, parent: 1, session: ownSession, tag: owner | 1},
		{pid: base, parent: 1, session: ownSession},
		{pid: base + 1, parent: base + 2, session: base + 1},
		{pid: base + 2, parent: self, session: base + 2},
		{pid: base + 3, parent: 1, session: base + 2},
		{pid: base + 4, parent: 1, session: ownSession, tag: owner | 1},
		{pid: base + 5, parent: 1, session: base + 5, tag: other | 1},
		{pid: base + 6, parent: 1, session: base + 9},
	}
	for name, c := range map[string]struct {
		family family
		want   []int
	}{
		"nothing":                    {family{}, nil},
		"by session and parent":      {family{leaders: []int{base + 2}}, []int{1, 2, 3}},
		"adopted":                    {family{adopted: true}, []int{1, 2, 3}},
		"never the guest's session":  {family{tags: []tag{owner | 1}}, []int{4}},
		"by owner":                   {family{owners: []tag{other}}, []int{5}},
		"a session without a leader": {family{sessions: []int{base + 9}}, []int{6}},
		"orphaned since it was seen": {family{known: []task{{pid: base + 6, parent: base + 7}}}, []int{6}},
		"an id that's reused":        {family{known: []task{{pid: base + 6, born: 1}}}, nil},
		"a session id that's reused": {family{sessions: []int{base + 5}}, nil},
	} {
		var got []int
		for _, member := range c.family.members(tasks) {
			got = append(got, member.pid-base)
		}
		assert.ElementsMatch(t, c.want, got, name)
	}
}
