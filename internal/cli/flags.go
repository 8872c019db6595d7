package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/text"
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

// A sizeValue is a flag that takes a size as the configuration does, such as 2GiB.
type sizeValue struct{ to *config.Size }

func (v sizeValue) Type() string   { return "size" }
func (v sizeValue) String() string { return v.to.String() }

func (v sizeValue) Set(word string) (err error) {
	*v.to, err = config.ParseSize(word)
	return err
}

// A pairsValue is a flag that takes NAME=VALUE, any number of times. Commas mean nothing in it.
type pairsValue struct {
	to *map[string]string
	// inherit makes a bare NAME take its value from the environment, which keeps the value off the command line.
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

// choiceFlag adds a flag that takes, and completes, one of words. Its default is the present value of *to.
func choiceFlag(cmd *cobra.Command, to *string, name, usage string, words ...string) {
	cmd.Flags().Var(choiceValue{to, words}, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp))
}

// explainFlagError names the flag that was meant, or the kind of value that one takes.
func explainFlagError(cmd *cobra.Command, err error) error {
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		var names []string
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
		if nearest := text.Nearest(cmp.Or(unknown.GetSpecifiedShortnames(), unknown.GetSpecifiedName()), names); nearest != "" {
			return fmt.Errorf("%w; did you mean --%s?", err, nearest)
		}
	}
	if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok && (errors.Is(err, strconv.ErrSyntax) || errors.Is(err, strconv.ErrRange)) {
		wanted := "a whole number"
		switch bad.GetFlag().Value.Type() {
		case "bool":
			wanted = "true or false, or no value"
		case "float64":
			wanted = "a number"
		case "uint16":
			wanted = "a whole number from 0 to 65535"
		}
		return fmt.Errorf("--%s takes %s, and not %q", bad.GetFlag().Name, wanted, bad.GetValue())
	}
	return err
}

// needs accepts from least to most arguments, and says which are wanted. A negative most is no limit.
func needs(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		usage := strings.TrimSuffix(cmd.UseLine(), " [flags]")
		switch {
		case len(args) < least:
			return fmt.Errorf("an argument is missing: %s", usage)
		case most == 0 && len(args) > 0 && cmd.HasSubCommands():
			var names []string
			for _, sub := range cmd.Commands() {
				names = append(names, sub.Name())
			}
			return fmt.Errorf("unexpected argument %q: %s takes one of %s", args[0], cmd.CommandPath(), strings.Join(names, ", "))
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
