package hook

import (
	"cmp"
	"slices"
	"strings"
)

// A commandLine is runc's or crun's:
//
//	[global flags] command [flags] ID [arguments]
//
// gpurun reads a few flags and passes every word on.
type commandLine struct {
	words   []string
	command string
	id      string
	// flags maps a flag's long name to its value.
	flags map[string]flagValue
}

// A flagValue is the end of a word, from offset on.
type flagValue struct{ word, offset int }

var commands = []string{
	"checkpoint", "create", "delete", "events", "exec", "features", "help", "kill", "list",
	"pause", "ps", "restore", "resume", "run", "spec", "start", "state", "update",
}

// valueFlags take a value, so that the next word is not a command or an id.
var valueFlags = []string{
	"root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager",
	"bundle", "config", "console-socket", "pid-file", "pidfd-socket", "preserve-fds",
	"image-path", "work-path", "parent-path", "page-server", "status-fd", "manage-cgroups-mode", "empty-ns",
	"lsm-profile", "lsm-mount-context", "network-lock",
	"process", "cwd", "env", "user", "additional-gids", "process-label", "apparmor", "cap", "cgroup",
}

// longFlag spells out a short flag that takes a value.
func (c commandLine) longFlag(short string) string {
	switch c.command {
	case "create", "run", "restore":
		return map[string]string{"b": "bundle", "f": "config"}[short]
	case "exec":
		return map[string]string{"p": "process", "e": "env", "u": "user", "g": "additional-gids", "c": "cap"}[short]
	default:
		return ""
	}
}

func parseCommandLine(words []string) commandLine {
	c := commandLine{words: words, flags: map[string]flagValue{}}
	for i := 0; i < len(words); i++ {
		word := words[i]
		switch {
		case word == "--":
		case len(word) > 1 && word[0] == '-':
			i += c.readFlag(i)
		case c.command == "":
			// Any other word is the value of a flag that gpurun does not know.
			// Taking it for the command would let a create pass unchecked.
			if slices.Contains(commands, word) {
				c.command = word
			}
		case c.id == "":
			if c.id = word; c.command == "exec" {
				return c // the rest is the container's command
			}
		}
	}
	return c
}

// readFlag reads the flag at word i, and returns how many more words it takes.
func (c commandLine) readFlag(i int) int {
	word := c.words[i]
	name, value, hasValue := strings.Cut(strings.TrimLeft(word, "-"), "=")
	// crun takes short flags in one word, as in -db DIR. These two have no value.
	short := strings.TrimLeft(word[1:], "dt")
	if long := cmp.Or(c.longFlag(name), c.longFlag(short)); long != "" {
		name = long
	} else if strings.HasPrefix(word, "--") && name != "" && !slices.Contains(valueFlags, name) {
		// crun takes any unique start of a flag's name.
		if at := slices.IndexFunc(valueFlags, func(flag string) bool { return strings.HasPrefix(flag, name) }); at >= 0 {
			name = valueFlags[at]
		}
	}
	switch takesValue := slices.Contains(valueFlags, name); {
	case hasValue && takesValue:
		c.flags[name] = flagValue{word: i, offset: len(word) - len(value)}
	case takesValue && i+1 < len(c.words):
		c.flags[name] = flagValue{word: i + 1}
		return 1
	case !hasValue && (name == "help" || name == "h"):
		c.flags["help"] = flagValue{word: i}
	case len(short) > 1 && c.longFlag(short[:1]) != "":
		c.flags[c.longFlag(short[:1])] = flagValue{word: i, offset: len(word) - len(short) + 1} // crun's -bDIR
	}
	return 0
}

// flag returns a flag's value, or "".
func (c commandLine) flag(name string) string {
	if at, ok := c.flags[name]; ok {
		return c.words[at.word][at.offset:]
	}
	return ""
}

// setFlag replaces the value of a flag that is there.
func (c commandLine) setFlag(name, value string) {
	at := c.flags[name]
	c.words[at.word] = c.words[at.word][:at.offset] + value
}
