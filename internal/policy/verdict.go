package policy

// A Kind says what sort of action a part is.
type Kind string

// The kinds.
const (
	KindCommand   Kind = "command"
	KindFileWrite Kind = "file_write"
	KindNetwork   Kind = "network"
	KindApply     Kind = "apply"
	KindHostTool  Kind = "host_tool"
	KindBuiltIn   Kind = "built_in" // asks whatever the policy allows
)

// A Part is one thing that an action would do, with its own decision.
type Part struct {
	Kind     Kind     `json:"kind"`
	Text     string   `json:"text"`
	Decision Decision `json:"decision"`
	// Rule is the pattern that decided, or else a setting: "default", "file_write", "network",
	// "apply", "neutral", "grant", "private address" or "built-in".
	Rule string `json:"rule"`
	// Reason says the same for a person, as in `matches the deny rule "sudo *"`.
	Reason string `json:"reason"`
}

// A Verdict is the decision on an action, which is that of its strictest part.
type Verdict struct {
	Decision Decision `json:"decision"`
	Parts    []Part   `json:"parts"`
	// Command is the line to show and run, with scripts expanded. Only [Policy.Command] sets it.
	Command string `json:"command,omitempty"`
	// Always is the narrowest grant that would turn this ask into an allow. It is zero if there is none.
	Always Grants `json:"-"`
}

// Deciding returns the parts that have the verdict's own decision.
func (v Verdict) Deciding() []Part {
	var parts []Part
	for _, p := range v.Parts {
		if p.Decision == v.Decision {
			parts = append(parts, p)
		}
	}
	return parts
}

// MustAsk returns the verdict with one more part, which asks whatever the policy allows and whatever was granted.
// Use it on a zero Verdict for an action that the policy does not judge.
func (v Verdict) MustAsk(subject, reason string) Verdict {
	part := Part{Kind: KindBuiltIn, Text: subject, Decision: Ask, Rule: "built-in", Reason: reason}
	v.Parts = append(v.Parts[:len(v.Parts):len(v.Parts)], part)
	v.Decision, v.Always = Stricter(v.Decision, Ask), Grants{}
	return v
}

// Allowed returns the verdict for an action that needs no rule, such as one that the user typed.
func Allowed(subject, reason string) Verdict {
	return verdictOf(Part{Kind: KindBuiltIn, Text: subject, Decision: Allow, Rule: "built-in", Reason: reason})
}

func verdictOf(parts ...Part) Verdict {
	v := Verdict{Parts: parts}
	for _, p := range parts {
		v.Decision = Stricter(v.Decision, p.Decision)
	}
	return v
}

// withAlways records, if the verdict asks, what to grant when the person answers "always".
func (v Verdict) withAlways(g Grants) Verdict {
	if v.Decision == Ask {
		v.Always = g
	}
	return v
}
