package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
)

// A durationValue is a flag that takes a length of time as the configuration does, such as 7d.
type durationValue struct{ to *time.Duration }

func (v durationValue) Type() string { return "duration" }

func (v durationValue) String() string {
	if *v.to == 0 {
		return "0"
	}
	return strings.Replace(v.to.String(), "h0m0s", "h", 1)
}

func (v durationValue) Set(word string) (err error) {
	*v.to, err = config.ParseDuration(word)
	return err
}

// A pairsValue is a flag that takes NAME=VALUE, any number of times. Commas mean nothing in it.
type pairsValue struct {
	to *map[string]string
	// inherit lets a bare NAME stand for this process's variable, which keeps its value off the command line.
	inherit bool
}

func (v pairsValue) Type() string   { return "NAME=VALUE" }
func (v pairsValue) String() string { return "" }

func (v pairsValue) Set(pair string) error {
	name, value, ok := strings.Cut(pair, "=")
	if !ok && v.inherit {
		value, ok = os.LookupEnv(name)
	}
	if !ok || name == "" {
		return fmt.Errorf("write it as %s", v.Type())
	}
	if *v.to == nil {
		*v.to = map[string]string{}
	}
	(*v.to)[name] = value
	return nil
}

// A choiceValue is a flag that takes one of a few words.
type choiceValue struct {
	to    *string
	words []string
}

func (v choiceValue) Type() string   { return strings.Join(v.words, "|") }
func (v choiceValue) String() string { return *v.to }

func (v choiceValue) Set(word string) error {
	word = strings.ToLower(word)
	if !slices.Contains(v.words, word) {
		return fmt.Errorf("use one of %s", strings.Join(v.words, ", "))
	}
	*v.to = word
	return nil
}

// choiceFlag adds a flag that takes, and completes, one of words. Its default is what to holds.
func choiceFlag(cmd *cobra.Command, to *string, name, usage string, words ...string) {
	cmd.Flags().Var(choiceValue{to, words}, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
}

// needs accepts from least to most arguments, and says which are wanted. A negative most is no limit.
func needs(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		usage := strings.TrimSuffix(cmd.UseLine(), " [flags]")
		switch {
		case len(args) < least:
			return fmt.Errorf("an argument is missing: %s", usage)
		case most >= 0 && len(args) > most:
			return fmt.Errorf("unexpected argument %q: %s", args[most], usage)
		case slices.Contains(args[:min(len(args), max(least, most, 1))], ""):
			// An unset shell variable must not come to mean the default sandbox.
			return fmt.Errorf("an argument is empty: %s", usage)
		}
		return nil
	}
}

// optional returns the argument, or "" if there is none.
func optional(args []string) string {
	if len(args) == 0 {
		return ""
	}
	return args[0]
}
