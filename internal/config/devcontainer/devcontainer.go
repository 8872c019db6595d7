// Package devcontainer reads a devcontainer.json, as far as a sandbox can follow it.
//
// It does no I/O and runs nothing. Every key that it does not follow is named in [File.Ignored], and one that it cannot
// do without is an error. Variables stay as they are written until [Variables.Expand], so a [File] holds no value of
// the host's and can be stored.
package devcontainer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tailscale/hujson"

	"sandbox-mcp/internal/support/text"
)

// A File is what a devcontainer.json asks for. Exactly one of Image and Build.Dockerfile is set.
type File struct {
	Image string
	Build Build
	User  string
	Inside
	Ignored []string // the keys that have no effect, sorted
}

// A Build says how the image is built. Its paths are relative to the folder of the devcontainer.json.
type Build struct {
	Dockerfile, Context, Target string
	Args                        map[string]string
}

// Inside is what a file asks of the commands in its container. Its JSON form is part of the state format.
type Inside struct {
	Env   map[string]string `json:"env,omitempty"`
	Setup []Step            `json:"setup,omitempty"`
}

// A Step is one command, or several that run together. Each has a shell of its own.
type Step []Command

// A Command is either a line for a shell, or a program and its arguments.
type Command struct {
	Line string   `json:"line,omitempty"`
	Args []string `json:"args,omitempty"`
}

// Shell returns the command as a line for a shell. Arguments are quoted after their variables are expanded.
func (c Command) Shell(v Variables) string {
	if c.Args == nil {
		return v.Expand(c.Line)
	}
	args := make([]string, len(c.Args))
	for i, arg := range c.Args {
		args[i] = v.Expand(arg)
	}
	return text.Join(args)
}

// Parse reads a file's text, which may have comments and trailing commas.
func Parse(content string) (*File, error) {
	plain, err := hujson.Standardize([]byte(content + "\n")) // A comment on the last line needs its end.
	if err != nil {
		return nil, errors.New(strings.TrimPrefix(err.Error(), "hujson: "))
	}
	top := &object{err: new(error)}
	if json.Unmarshal(plain, &top.members) != nil {
		return nil, errors.New("it must be one JSON object")
	}
	if _, compose := top.members["dockerComposeFile"]; compose {
		return nil, errors.New("it has dockerComposeFile, but a sandbox is one container")
	}

	f := &File{Image: top.text("image")}
	build := top.object("build")
	// The keys at the top are the older spelling.
	f.Build = Build{
		Dockerfile: cmp.Or(top.text("dockerFile"), build.text("dockerfile")), Context: cmp.Or(top.text("context"), build.text("context"), "."),
		Target: build.text("target"), Args: build.variables("args"),
	}
	f.User = cmp.Or(top.text("remoteUser"), top.text("containerUser"))
	f.Env = overlay(top.variables("containerEnv"), top.variables("remoteEnv"))
	for _, key := range []string{"onCreateCommand", "updateContentCommand", "postCreateCommand"} {
		if step := top.step(key); len(step) > 0 {
			f.Setup = append(f.Setup, step)
		}
	}
	delete(top.members, "name") // These two ask for nothing.
	delete(top.members, "$schema")
	f.Ignored = slices.Sorted(slices.Values(append(top.unread(), build.unread()...)))

	switch {
	case *top.err != nil:
		return nil, *top.err
	case f.Build.Dockerfile != "":
		f.Image = ""
	case f.Image == "":
		return nil, errors.New("it has neither image nor build.dockerfile")
	default:
		f.Build = Build{}
	}
	return f, nil
}

// overlay lays remoteEnv over containerEnv. A ${containerEnv:NAME} in it means containerEnv's value, if there is one.
func overlay(container, remote map[string]string) map[string]string {
	env := maps.Clone(container)
	for name, value := range remote {
		env[name] = replaceVariables(value, func(v variable) (string, bool) {
			value, ok := container[v.name]
			return value, ok && v.kind == containerEnv
		})
	}
	return env
}

// HostVariables returns the names of the host's variables that the file reads. The ignored keys read none.
func (f *File) HostVariables() []string {
	texts := []string{f.Image, f.User, f.Build.Dockerfile, f.Build.Context, f.Build.Target}
	texts = slices.AppendSeq(texts, maps.Values(f.Build.Args))
	return namesIn(append(texts, f.texts()...), localEnv)
}

// HostVariables returns the names of the host's variables that the environment and the set-up read.
func (in Inside) HostVariables() []string { return namesIn(in.texts(), localEnv) }

// ImageVariables returns the names of the image's variables that the environment and the set-up read.
func (in Inside) ImageVariables() []string { return namesIn(in.texts(), containerEnv) }

func (in Inside) texts() []string {
	texts := slices.Collect(maps.Values(in.Env))
	for _, command := range slices.Concat(in.Setup...) {
		texts = append(append(texts, command.Line), command.Args...)
	}
	return texts
}

// Label is the label in which an image carries settings of its own.
const Label = "devcontainer.metadata"

// UserOfLabel returns the user that a [Label] names, or "". The label is one object, or an array in which the last wins.
func UserOfLabel(label string) string {
	if !strings.HasPrefix(strings.TrimSpace(label), "[") {
		label = "[" + label + "]"
	}
	var entries []struct{ RemoteUser, ContainerUser string }
	_ = json.Unmarshal([]byte(label), &entries) // What is damaged names nobody.
	var remote, container string
	for _, e := range entries {
		remote, container = cmp.Or(e.RemoteUser, remote), cmp.Or(e.ContainerUser, container)
	}
	return cmp.Or(remote, container)
}

// An object is a JSON object whose members are removed as they are read. It keeps the first error.
type object struct {
	prefix  string // of its keys, in messages
	members map[string]json.RawMessage
	err     *error
}

func (o *object) fail(key, expected string) {
	*o.err = cmp.Or(*o.err, fmt.Errorf("%s%s must be %s", o.prefix, text.Line(key), expected))
}

// take decodes and removes a member. One that is absent or null leaves the target as it is.
func (o *object) take(key, expected string, target any) {
	if raw, ok := o.members[key]; ok && json.Unmarshal(raw, target) != nil {
		o.fail(key, expected)
	}
	delete(o.members, key)
}

func (o *object) text(key string) (value string) {
	o.take(key, "a string", &value)
	return value
}

func (o *object) object(key string) *object {
	inner := &object{prefix: o.prefix + key + ".", err: o.err}
	o.take(key, "an object", &inner.members)
	return inner
}

// variables reads an object of names and values. A number or a boolean counts as its text, and a null as no value.
func (o *object) variables(key string) map[string]string {
	inner, values := o.object(key), map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(inner.members)) {
		switch raw := inner.members[name]; raw[0] {
		case 'n':
		case '"', '{', '[':
			values[name] = inner.text(name)
		default:
			values[name] = string(raw)
		}
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(values[name], "\x00") {
			inner.fail(name, "a variable, with no = in its name and no NUL")
		}
	}
	return values
}

// step reads a command, or an object of commands.
func (o *object) step(key string) (step Step) {
	keys := []string{key}
	if bytes.HasPrefix(o.members[key], []byte("{")) {
		o = o.object(key)
		keys = slices.Sorted(maps.Keys(o.members))
	}
	const expected = "a string or an array of strings"
	for _, key := range keys {
		var command Command
		if bytes.HasPrefix(o.members[key], []byte("[")) {
			o.take(key, expected, &command.Args)
		} else {
			o.take(key, expected, &command.Line)
		}
		if len(command.Args) > 0 || strings.TrimSpace(command.Line) != "" {
			step = append(step, command)
		}
	}
	return step
}

// unread returns the keys that are left, apart from those with an empty value.
func (o *object) unread() (keys []string) {
	for key, raw := range o.members {
		if !slices.Contains([]string{"null", `""`, "{}", "[]"}, string(bytes.Join(bytes.Fields(raw), nil))) {
			keys = append(keys, o.prefix+key)
		}
	}
	return keys
}
