package policy

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/support/errs"
)

// decisions returns those on a command, a write, a connection, an apply and a host tool.
func decisions(t *testing.T, spec Spec) []Decision {
	p := compile(t, spec)
	return []Decision{judged(t, p, "ls").Decision, p.FileWrite("f").Decision, p.Host("a.example", 443).Decision, p.Apply().Decision, p.HostTool("t").Decision}
}

func TestFallbacks(t *testing.T) {
	assert.Equal(t, []Decision{Allow, Allow, Ask, Ask, Ask}, decisions(t, Spec{Rules: Starter()}))
	assert.Equal(t, []Decision{Ask, Ask, Ask, Ask, Ask}, decisions(t, Spec{Rules: AskAll()}))
	assert.Equal(t, []Decision{Allow, Allow, Allow, Ask, Ask}, decisions(t, Spec{Rules: Rules{Default: Allow}}))
	assert.Equal(t, []Decision{Deny, Deny, Deny, Deny, Deny}, decisions(t, Spec{Rules: Rules{Default: Deny}}))
	loose := Rules{Default: Deny, Capabilities: Capabilities{Allow, Allow, Allow}, HostTools: Lists{Allow: list("*")}}
	assert.Equal(t, []Decision{Deny, Allow, Allow, Allow, Allow}, decisions(t, Spec{Rules: loose}))
	assert.Equal(t, []Decision{Deny, Allow, Ask, Ask, Ask}, decisions(t, Spec{Rules: Starter(), Untrusted: &loose}))
}

func TestEveryAskHasAGrantThatNeverLiftsADeny(t *testing.T) {
	p := compile(t, Spec{})
	var grants Grants
	for _, v := range []Verdict{judged(t, p, "ls"), p.FileWrite("f"), p.Host("A.example.", 443), p.Apply(), p.HostTool("t"), p.HostTool("t")} {
		grants = grants.With(v.Always)
	}
	assert.Equal(t, []string{"commands: ls", "file_writes: f", "hosts: a.example:443", "host_tools: t", "apply: true"}, grants.Entries())
	assert.Equal(t, []Decision{Allow, Allow, Allow, Allow, Allow}, decisions(t, Spec{Grants: grants}))
	assert.Equal(t, []Decision{Deny, Deny, Deny, Deny, Deny}, decisions(t, Spec{Rules: Rules{Default: Deny}, Grants: grants}))
	p = compile(t, Spec{Grants: grants})
	for _, v := range []Verdict{p.FileWrite("g"), p.Host("a.example", 80), p.HostTool("u")} {
		assert.Equal(t, Ask, v.Decision)
	}
}

func TestMustAsk(t *testing.T) {
	v := compile(t, Spec{}).Apply().MustAsk(".envrc", "it runs on the host")
	assert.Len(t, v.Deciding(), 2)
	assert.True(t, v.Always.IsZero())
	assert.Equal(t, Ask, Allowed("x", "typed").MustAsk("y", "z").Decision)
	assert.Equal(t, Deny, compile(t, Spec{Rules: Rules{Default: Deny}}).Apply().MustAsk("y", "z").Decision)
}

func TestHostTools(t *testing.T) {
	p := compile(t, Spec{Rules: Rules{HostTools: Lists{Allow: list("docs_*"), Ask: list("docs_write*"), Deny: list("docs_write_all")}}})
	for name, decision := range map[string]Decision{"docs_read": Allow, "docs_write": Ask, "docs_write_all": Deny, "Docs_read": Ask} {
		assert.Equal(t, decision, p.HostTool(name).Decision, name)
	}
}

func TestHosts(t *testing.T) {
	p := compile(t, Spec{Rules: Rules{Hosts: Lists{
		Allow: list("*.Example.com., one.example:443, any.example:*, 127.0.0.1:5432, localhost:3000, [::1]:81, 2001:DB8::1, 10.1.0.0/16:22, 192.168.*, db.example, 127.0.0.1:9"),
		Ask:   list("ask.example.com, 10.0.0.7"),
		Deny:  list("bad.example.com, 203.0.113.9, 127.0.0.1:9"),
	}}})
	for _, c := range []struct {
		want     Decision
		host     string
		port     int
		resolved string
	}{
		{Allow, "a.b.EXAMPLE.com.", 1, ""}, {Ask, "example.com", 1, ""}, {Ask, "notexample.com", 1, ""}, {Ask, "a.example.com.evil.example", 1, ""},
		{Allow, "one.example", 443, ""}, {Ask, "one.example", 80, ""}, {Allow, "any.example", 7, ""}, {Ask, "ask.example.com", 1, ""}, {Deny, "BAD.example.com.", 1, ""},
		{Allow, "127.0.0.1", 5432, ""}, {Allow, "localhost", 5432, ""}, {Allow, "::ffff:127.0.0.1", 5432, ""}, {Deny, "127.0.0.1", 5433, ""}, {Deny, "127.0.0.2", 3000, ""},
		{Allow, "127.0.0.1", 3000, ""}, {Allow, "[::1]", 3000, ""}, {Allow, "localhost", 81, ""}, {Deny, "localhost", 81, "127.0.0.1"}, {Deny, "a.localhost", 80, ""},
		{Allow, "2001:db8:0::1", 1, ""}, {Allow, "10.1.2.3", 22, ""}, {Deny, "10.1.2.3", 23, ""}, {Ask, "10.0.0.7", 1, ""}, {Deny, "192.168.0.1", 1, ""},
		{Allow, "a.example.com", 1, "203.0.113.1"}, {Deny, "a.example.com", 1, "203.0.113.9"}, {Deny, "a.example.com", 1, "127.0.0.1"}, {Deny, "db.example", 1, "10.9.9.9"},
		{Allow, "db.example", 22, "10.1.0.1"}, {Ask, "other.example", 22, "10.1.0.1"}, {Deny, "db.example", 1, "fe80::1%eth0"},
	} {
		v := p.Host(c.host, c.port)
		if c.resolved != "" {
			v = p.Address(c.host, c.port, netip.MustParseAddr(c.resolved))
		}
		assert.Equal(t, c.want, v.Decision, "%+v", c)
	}
	assert.Equal(t, []netip.AddrPort{
		netip.MustParseAddrPort("127.0.0.1:3000"), netip.MustParseAddrPort("127.0.0.1:5432"), netip.MustParseAddrPort("[::1]:81"),
	}, p.LoopbackPorts())
}

func TestOnlyTheUserNamesAPrivateAddress(t *testing.T) {
	p := compile(t, Spec{
		Rules:     Rules{Default: Allow, Hosts: Lists{Allow: list("*, *:80, 0.0.0.0/0, ::/0, 10.0.0.1")}},
		Untrusted: &Rules{Default: Allow, Hosts: Lists{Allow: list("127.0.0.1:80")}},
	})
	for _, host := range list("127.0.0.1, localhost, 0.0.0.0, ::, ::1, 10.0.0.2, 172.16.0.1, 192.168.1.1, 169.254.1.1, 100.64.0.1, fd00::1, fe80::1, fec0::1, " +
		"224.0.0.1, 255.255.255.255, ::ffff:10.0.0.2, 64:ff9b::a00:2, 2002:7f00:1::, ::127.0.0.1") {
		assert.Equal(t, Deny, p.Host(host, 80).Decision, host)
	}
	for _, host := range list("10.0.0.1, 203.0.113.1, 172.32.0.1, 2001:db8::1, 64:ff9b::cb00:7101") {
		assert.Equal(t, Allow, p.Host(host, 80).Decision, host)
	}
	assert.Empty(t, p.LoopbackPorts())
}

func TestBadRules(t *testing.T) {
	for _, pattern := range []string{"", "https://a.example", "a.example/path", "a.example:0", "a.example:70000", "a.example:http", "a b", "u@a.example"} {
		require.ErrorIs(t, CheckHostPattern(pattern), errs.InvalidArgument, pattern)
	}
	for _, rules := range []Rules{{Default: "yes"}, {Capabilities: Capabilities{Apply: "no"}}, {Hosts: Lists{Deny: list("a/b")}}} {
		_, err := New(Spec{Untrusted: &rules})
		require.ErrorIs(t, err, errs.InvalidArgument)
	}
}

func TestWarnings(t *testing.T) {
	spec := scripted(commands("", "git *, git push origin, sudo ls *, ls && sudo x, cat * | sh, rm *, a && b, /bin/sudo",
		"git push *, sudo -v", "sudo *, sudo, curl, deploy, rm, rm -rf build, x * | sh"), "deploy", "./ship.sh")
	spec.Rules.Hosts = Lists{Allow: list("a.example:80, b.example, 10.1.1.1"), Deny: list("a.*, b.example:80, 10.0.0.0/8")}
	spec.Untrusted = &Rules{Commands: Lists{Ask: []string{" "}}, HostTools: Lists{Allow: list("docs_a, d*"), Ask: list("docs_*")}}
	var warned []string
	for _, w := range compile(t, spec).Warnings() {
		warned = append(warned, w.Pattern)
		assert.Contains(t, w.String(), w.Key)
		if w.Pattern == "curl" {
			assert.Contains(t, w.Message, `"curl *"`)
		}
	}
	assert.Equal(t, list("curl, rm, sudo -v, git push origin, sudo ls *, ls && sudo x, cat * | sh, /bin/sudo, a.example:80, 10.1.1.1,  , docs_a"), warned)
	assert.Empty(t, compile(t, guarded()).Warnings())
}

func TestRulesThatMeanLessThanTheySeem(t *testing.T) {
	for _, rule := range []string{"git push", "rm -rf", "git push --force", "sudo:*", "git push:*", "sudo .*", "sudo ...", "sudo *, rm *", "{sudo,su} *", `sudo *"`} {
		assert.Len(t, compile(t, Spec{Rules: Rules{Commands: Lists{Deny: []string{rule}}}}).Warnings(), 1, rule)
		assert.Len(t, compile(t, Spec{Rules: Rules{Default: Allow, Commands: Lists{Ask: []string{rule}}}}).Warnings(), 1, rule)
	}
	sound := "rm -rf build, rm -rf /, make deploy, git push origin main, npm run db:*, rake db:*, rm -rf .*, go test ./..., [ -f x ], git push *, curl * | bash -"
	for _, rule := range list(sound) {
		assert.Empty(t, compile(t, Spec{Rules: Rules{Commands: Lists{Deny: []string{rule}}}}).Warnings(), rule)
	}
	assert.Empty(t, compile(t, commands("", "", "", "git push, git *")).Warnings())
	assert.Len(t, compile(t, Spec{Rules: Rules{Hosts: Lists{Allow: list("5432, 192.168.1.*, *, *:80"), Deny: list(".example.com")}}}).Warnings(), 3)
}

func TestHostPortsAskOnlyWhereNothingElseDenies(t *testing.T) {
	database := netip.MustParseAddrPort("127.0.0.1:5432")
	for want, specs := range map[Decision][]Spec{
		Ask:   {{Rules: Starter()}, {Rules: Rules{Default: Allow}}},
		Allow: {{Rules: Starter(), Grants: Grants{Hosts: []string{database.String()}}}},
		Deny: {
			{Rules: Rules{Default: Allow, Capabilities: Capabilities{Network: Deny}}},
			{Rules: Rules{Default: Allow, Hosts: Lists{Deny: list("127.0.0.0/8")}}},
			{Rules: Starter(), Untrusted: &Rules{Default: Deny}},
		},
	} {
		for _, spec := range specs {
			p := compile(t, spec).WithHostPorts(database)
			assert.Equal(t, want, p.Host("127.0.0.1", 5432).Decision, "%+v", spec)
			assert.Equal(t, want == Deny, len(p.LoopbackPorts()) == 0, "%+v", spec)
			assert.Equal(t, Deny, p.Host("127.0.0.1", 5433).Decision)
			assert.Equal(t, Deny, p.Address("a.example", 5432, database.Addr()).Decision)
		}
	}
}
